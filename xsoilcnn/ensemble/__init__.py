"""The fitted model: its seeds, the rows that calibrate it, and its files."""
