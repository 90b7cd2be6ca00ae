"""Grids, coordinates and polygons. Nothing here reads a raster."""
