"""Soil zones: Gaussian mixtures chosen by BIC, for tables and cubes."""
