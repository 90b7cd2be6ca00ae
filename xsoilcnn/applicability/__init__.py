"""The dissimilarity index (DI), the local point density (LPD) and the area of applicability (AOA).

`dissimilarity` defines them from the training rows, `assessment` computes them for new places, and `estimator` is
what users hold. The nearest-neighbour search beneath them is in `distances`, which `shortlist` speeds up.
"""
