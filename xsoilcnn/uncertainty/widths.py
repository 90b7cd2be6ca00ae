"""The shape of an interval: how far it reaches below and above, by the prediction and its dissimilarity index (DI).

All values here are on the modelled scale. Conformal calibration then multiplies the reaches by one number.
"""

from dataclasses import dataclass

import numpy as np

# There are two knots, and one more for each so many rows.
ROWS_PER_KNOT = 250
MAX_KNOTS = 7
# Tails are thin on data, so each knot and the DI's slope are pulled towards a straight trend, as if by so many rows.
KNOT_PRIOR_ROWS = 40
SLOPE_PRIOR_ROWS = 300
# The error density at a tail quantile, times that quantile. It turns a number of rows into a penalty.
TAIL_DENSITY = 0.17
# The shortest reach, as a share of the typical one.
MIN_REACH = 0.1
N_REWEIGHTINGS = 40
# A smaller residual, as a share of the typical reach, gains no more weight.
MIN_RESIDUAL = 0.01


@dataclass(frozen=True, eq=False)
class Widths:
    """Quantile regressions of the errors below and above, piecewise linear in the prediction and rising with the DI.

    Beyond the predictions that they were fitted on, they may widen but never narrow.

    Attributes
    ----------
    knots
        The predictions at which the lines bend, of shape (n_knots,).
    at_knots
        The reach below and above at each knot where the DI is 0, of shape (2, n_knots).
    slopes
        The rise of the reach below and above for one unit of DI, of shape (2,).
    floor
        The shortest reach.
    """

    knots: np.ndarray
    at_knots: np.ndarray
    slopes: np.ndarray
    floor: float

    @classmethod
    def constant(cls) -> "Widths":
        """Return widths that reach 1 below and above, everywhere."""
        return cls(knots=np.zeros(1), at_knots=np.ones((2, 1)), slopes=np.zeros(2), floor=1.0)

    @classmethod
    def fit(cls, predicted: np.ndarray, di: np.ndarray, errors: np.ndarray, level: float) -> "Widths":
        """Fit the reaches that hold a share `level` of the `errors` (observed less predicted) of held-out rows."""
        n_knots = min(MAX_KNOTS, 2 + len(errors) // ROWS_PER_KNOT)
        knots = np.unique(np.quantile(predicted, np.linspace(0.02, 0.98, n_knots)))
        hat_functions = np.column_stack([np.interp(predicted, knots, peak) for peak in np.eye(len(knots))])
        di_mean = di.mean()
        di_sd = di.std() or 1.0
        design = np.column_stack([hat_functions, (di - di_mean) / di_sd])

        # The regressions work in units of the typical reach, which must not be 0.
        sizes = np.abs(errors)
        unit = float(np.quantile(sizes, level)) or float(sizes.max()) or 1.0
        prior = straight_trend(predicted, sizes / unit, knots, level)
        by_side = [_fit_tail(design, side * errors / unit, (1 + level) / 2, prior) for side in (-1, 1)]
        coefficients = unit * np.array(by_side)
        slopes = coefficients[:, -1] / di_sd
        at_knots = coefficients[:, :-1] - slopes[:, None] * di_mean

        # Two outer knots, a whole range away, carry the trend on where it widens.
        rise = unit * (prior[-1] - prior[0])
        span = np.ptp(knots) or 1.0
        at_first = at_knots[:, 0] + max(-rise, 0)
        at_last = at_knots[:, -1] + max(rise, 0)
        return cls(
            knots=np.r_[knots[0] - span, knots, knots[-1] + span],
            at_knots=np.column_stack([at_first, at_knots, at_last]),
            slopes=slopes,
            floor=MIN_REACH * unit,
        )

    def __call__(self, predicted: np.ndarray, di: np.ndarray) -> np.ndarray:
        """Return the reach below and above for each row, of shape (2, n_rows)."""
        at_zero_di = np.array([np.interp(predicted, self.knots, side) for side in self.at_knots])
        return np.maximum(at_zero_di + self.slopes[:, None] * di, self.floor)


def straight_trend(predicted: np.ndarray, sizes: np.ndarray, knots: np.ndarray, level: float) -> np.ndarray:
    """Return the quantile `level` of the errors' `sizes` at `knots`, if they grow in a straight line.

    All rows inform this line, whereas few inform a tail.
    """
    if len(knots) < 2 or not sizes.any():
        return np.ones(len(knots))
    offsets = predicted.clip(knots[0], knots[-1]) - predicted.mean()
    slope = np.cov(offsets, sizes)[0, 1] / offsets.var(ddof=1)
    # The slope is shrunk by its uncertainty, so that chance alone tilts nothing.
    explained = offsets.var() * len(sizes) * slope**2
    if explained:
        slope *= max(0, 1 - 2 * sizes.var() / explained)

    mean_size = sizes.mean()
    at_rows = np.maximum(mean_size + slope * offsets, mean_size / 3)
    at_knots = np.maximum(mean_size + slope * (knots - predicted.mean()), mean_size / 3)
    mean_to_quantile = np.quantile(sizes / at_rows, level) or 1 / mean_size
    return at_knots * mean_to_quantile


def _fit_tail(design: np.ndarray, errors: np.ndarray, quantile: float, prior_at_knots: np.ndarray) -> np.ndarray:
    """Fit a quantile regression by reweighted least squares, pulled towards `prior_at_knots` and no effect of the DI.

    Return a coefficient for each knot, and last that of the DI.
    """
    prior = np.r_[prior_at_knots, 0]
    penalty = TAIL_DENSITY * np.r_[KNOT_PRIOR_ROWS / prior_at_knots, SLOPE_PRIOR_ROWS]
    coefficients = prior
    for _ in range(N_REWEIGHTINGS):
        residuals = errors - design @ coefficients
        weights = np.where(residuals > 0, quantile, 1 - quantile) / np.maximum(np.abs(residuals), MIN_RESIDUAL)
        weighted_design = design.T * weights
        normal_matrix = weighted_design @ design + np.diag(penalty)
        right_side = weighted_design @ errors + penalty * prior
        coefficients = np.linalg.solve(normal_matrix, right_side)
        if coefficients[-1] < 0:
            # An unfamiliar place must never get the narrower interval.
            coefficients = np.r_[np.linalg.solve(normal_matrix[:-1, :-1], right_side[:-1]), 0]
    return coefficients
