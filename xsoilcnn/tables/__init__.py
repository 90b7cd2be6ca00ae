"""Users' tables and vector files, as they come."""
