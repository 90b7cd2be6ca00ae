"""The dissimilarity index (DI) and the area of applicability (AOA)."""
