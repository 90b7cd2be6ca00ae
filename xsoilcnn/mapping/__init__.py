"""Applying a model to a cube or to samples, and what can be computed from the resulting maps."""
