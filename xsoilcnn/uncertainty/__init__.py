"""Ensemble statistics, conformal intervals, smearing and the area of applicability."""
