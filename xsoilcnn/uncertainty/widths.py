"""How far below and above a prediction its interval reaches, before conformal calibration."""

from dataclasses import dataclass

import numpy as np

ROWS_PER_KNOT, MOST_KNOTS = 400, 7
# The pull towards a constant width, in rows' worth, on each knot and on the DI's slope. Tails are thin on data.
KNOT_PRIOR, SLOPE_PRIOR = 40, 300
# The error density at a tail quantile, times that quantile, which turns rows' worth into a penalty.
TAIL_DENSITY = 0.17
NARROWEST = 0.1


@dataclass(frozen=True, eq=False)
class Widths:
    """Quantile regressions of the errors below and above: piecewise linear in the prediction, rising with DI.

    Beyond the `knots` the level has no further effect, and the DI keeps widening the interval.

    Attributes
    ----------
    at_knots, slopes
        (below, above): the reach at each knot where DI is 0, and its rise per unit of DI.
    """

    knots: np.ndarray
    at_knots: np.ndarray
    slopes: np.ndarray
    floor: float

    @classmethod
    def constant(cls) -> "Widths":
        return cls(np.zeros(1), np.ones((2, 1)), np.zeros(2), 1.0)

    @classmethod
    def fit(cls, predicted: np.ndarray, di: np.ndarray, errors: np.ndarray, level: float) -> "Widths":
        count = min(MOST_KNOTS, 2 + len(errors) // ROWS_PER_KNOT)
        knots = np.unique(np.quantile(predicted, np.linspace(0.02, 0.98, count)))
        hats = np.column_stack([np.interp(predicted, knots, peak) for peak in np.eye(len(knots))])
        centre, spread = di.mean(), di.std() or 1.0
        design = np.column_stack([hats, (di - centre) / spread])
        unit = float(np.quantile(np.abs(errors), level)) or float(np.abs(errors).max()) or 1.0
        sides = unit * np.array([_tail(design, sign * errors / unit, (1 + level) / 2) for sign in (-1, 1)])
        slopes = sides[:, -1] / spread
        return cls(knots, sides[:, :-1] - slopes[:, None] * centre, slopes, NARROWEST * unit)

    def __call__(self, predicted: np.ndarray, di: np.ndarray) -> np.ndarray:
        """(below, above) for each row."""
        by_level = np.array([np.interp(predicted, self.knots, side) for side in self.at_knots])
        return np.maximum(by_level + self.slopes[:, None] * di, self.floor)


def _tail(design: np.ndarray, errors: np.ndarray, quantile: float) -> np.ndarray:
    """Penalised quantile regression by reweighted least squares, for errors whose typical reach is 1."""
    prior = np.r_[np.ones(design.shape[1] - 1), 0]
    penalty = TAIL_DENSITY * np.where(prior, KNOT_PRIOR, SLOPE_PRIOR)
    coefficients = prior
    for _ in range(40):
        residuals = errors - design @ coefficients
        weighted = design.T * (np.where(residuals > 0, quantile, 1 - quantile) / np.maximum(np.abs(residuals), 0.01))
        normal, right = weighted @ design + np.diag(penalty), weighted @ errors + penalty * prior
        coefficients = np.linalg.solve(normal, right)
        if coefficients[-1] < 0:
            # An unfamiliar place must never get the narrower interval.
            coefficients = np.r_[np.linalg.solve(normal[:-1, :-1], right[:-1]), 0]
    return coefficients
