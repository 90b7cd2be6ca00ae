"""Model families behind one protocol. NumPy in, NumPy out."""
