"""Who trains and who scores."""
