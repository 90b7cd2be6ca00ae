"""Conformal intervals, smeared means, and the errors of regional totals."""
