"""Tuning, the final ensemble, its bands and its files."""
