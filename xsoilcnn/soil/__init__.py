"""Soil arithmetic: from horizons to standard layers and stocks."""
