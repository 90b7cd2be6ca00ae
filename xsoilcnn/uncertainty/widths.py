"""How far below and above a prediction its interval reaches, before conformal calibration."""

from dataclasses import dataclass

import numpy as np

ROWS_PER_KNOT, MOST_KNOTS = 250, 7
# The pull towards a straight trend, in rows' worth, on each knot and on the DI's slope. Tails are thin on data.
KNOT_PRIOR, SLOPE_PRIOR = 40, 300
# The error density at a tail quantile, times that quantile, which turns rows' worth into a penalty.
TAIL_DENSITY = 0.17
NARROWEST = 0.1


@dataclass(frozen=True, eq=False)
class Widths:
    """Quantile regressions of the errors below and above: piecewise linear in the prediction, rising with DI.

    Beyond the predictions that they were fitted on, they may widen but never narrow.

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
        prior = trend(predicted, np.abs(errors) / unit, knots, level)
        sides = unit * np.array([_tail(design, sign * errors / unit, (1 + level) / 2, prior) for sign in (-1, 1)])
        slopes, at_knots = sides[:, -1] / spread, sides[:, :-1] - (sides[:, -1] / spread)[:, None] * centre
        # Two outer knots, a whole range away, carry the trend on where it widens.
        rise, span = unit * (prior[-1] - prior[0]), np.ptp(knots) or 1.0
        outer = np.column_stack([at_knots[:, 0] + max(-rise, 0), at_knots, at_knots[:, -1] + max(rise, 0)])
        return cls(np.r_[knots[0] - span, knots, knots[-1] + span], outer, slopes, NARROWEST * unit)

    def __call__(self, predicted: np.ndarray, di: np.ndarray) -> np.ndarray:
        """(below, above) for each row."""
        by_level = np.array([np.interp(predicted, self.knots, side) for side in self.at_knots])
        return np.maximum(by_level + self.slopes[:, None] * di, self.floor)


def trend(predicted: np.ndarray, sizes: np.ndarray, knots: np.ndarray, level: float) -> np.ndarray:
    """The reach at `knots` if errors grow in a straight line. All rows tell that, where few tell of a tail."""
    if len(knots) < 2 or not sizes.any():
        return np.ones(len(knots))
    along = predicted.clip(knots[0], knots[-1]) - predicted.mean()
    slope = np.cov(along, sizes)[0, 1] / along.var(ddof=1)
    # Shrunk by its own uncertainty, so that chance alone tilts nothing.
    slope *= max(0, 1 - 2 * sizes.var() / (along.var() * len(sizes) * slope**2 or np.inf))
    at_rows, at_knots = (
        np.maximum(sizes.mean() + slope * where, sizes.mean() / 3) for where in (along, knots - predicted.mean())
    )
    return at_knots * (np.quantile(sizes / at_rows, level) or 1 / sizes.mean())


def _tail(design: np.ndarray, errors: np.ndarray, quantile: float, at_knots: np.ndarray) -> np.ndarray:
    """Quantile regression by reweighted least squares, pulled towards the reaches `at_knots`."""
    prior, penalty = np.r_[at_knots, 0], TAIL_DENSITY * np.r_[KNOT_PRIOR / at_knots, SLOPE_PRIOR]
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
