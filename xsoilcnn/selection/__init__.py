"""Choosing predictors by cross-validation."""
