"""Applying a model: to tiles, to whole cubes and to samples."""
