"""How a model's error grows as places become less like its training data."""

from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_integer, require_choice
from xsoilcnn._core.display import Summarised, Summary, axes_or_new
from xsoilcnn.evaluation.metrics import METRICS
from xsoilcnn.evaluation.ranking import metric_direction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Variable = Literal["di", "lpd", "distance"]
Curve = Literal["monotone", "linear", "log"]

AXIS_LABELS = {
    "di": "Dissimilarity index",
    "lpd": "Local point density",
    "distance": "Distance to a training point (m)",
}
# The monotone curve is a sum of this many cubic B-splines.
N_SPLINES = 6


class ErrorProfile(Summarised):
    """A metric in a moving window along DI, LPD or distance, and a curve through it.

    Get one from ``model.error_profile()`` or ``applicability.error_profile(...)``, and map it with
    ``cube.dsm.aoa(..., errors=profile)``.

    Parameters
    ----------
    variable : {"di", "lpd", "distance"}, default "di"
        What the error is related to: the dissimilarity index, the local point density, or the distance in metres
        to the nearest training point.
    metric : {"rmse", "mae", "ccc", "r2", "nse", "rpd"}, default "rmse"
        The metric to compute in each window.
    window : int, default 5
        The number of rows in each window.
    curve : {"monotone", "linear", "log"}, default "monotone"
        "monotone" is a spline on which the metric can only worsen with DI or distance, or improve with LPD.
        "linear" is a line, and "log" a line in the logarithm of the LPD.
    through_squares : bool, default True
        For RMSE, fit the curve to the windows' mean squares, and take its root. False fits their RMSE, as CAST
        does, which understates it: by nearly half for a skewed target.

    Attributes
    ----------
    windows_ : pandas.DataFrame
        Each complete window's middle value and metric.
    range_ : (float, float)
        The lowest and highest value of the variable that was fitted on.
    coefficients_ : ndarray
        The splines' coefficients, or the line's intercept and slope.
    threshold_ : float or None
        The threshold of the DI that it was fitted on, if that is known.

    Examples
    --------
    >>> di = np.linspace(0, 1, 50)
    >>> profile = ErrorProfile(metric="mae", curve="linear").fit(2 * di, 0 * di, di)
    >>> profile.predict([0.25, 9]).round(2).tolist()
    [0.5, 2.0]
    """

    def __init__(
        self,
        variable: Variable = "di",
        metric: str = "rmse",
        window: int = 5,
        curve: Curve = "monotone",
        *,
        through_squares: bool = True,
    ) -> None:
        self.variable = variable
        self.metric = metric
        self.window = window
        self.curve = curve
        self.through_squares = through_squares
        self.threshold_: float | None = None

    def fit(self, observed: ArrayLike, predicted: ArrayLike, values: ArrayLike) -> "ErrorProfile":
        """Compute the metric in each window, and fit the curve.

        Parameters
        ----------
        observed, predicted : array-like of shape (n_samples,)
            The measured values and their cross-validated predictions.
        values : array-like of shape (n_samples,)
            The variable, as each row's fold saw it. Rows with any missing value are left out.

        Returns
        -------
        ErrorProfile
            This profile, fitted.
        """
        require_choice("variable", self.variable, get_args(Variable))
        require_choice("curve", self.curve, get_args(Curve) if self.variable == "lpd" else ["monotone", "linear"])
        # The metric improves with density, and worsens with the other variables.
        better_sign = metric_direction(self.metric)
        slope_sign = better_sign if self.variable == "lpd" else -better_sign
        as_integer("window", self.window, 2)

        observed, predicted, values = _sort_complete_rows(observed, predicted, values)
        if len(values) < self.window + N_SPLINES or np.ptp(values) == 0:
            raise ValueError(f"{len(values)} rows, or their spread in {self.variable}, are too little for a profile.")
        self.windows_ = self._score_windows(observed, predicted, values)
        self.range_ = (float(values[0]), float(values[-1]))

        middles, scores = self.windows_.to_numpy().T
        if self._fits_squares:
            scores = scores**2
        if self.curve == "monotone":
            self.coefficients_ = _fit_monotone_spline(self._basis(middles), scores, slope_sign, self.window)
        else:
            self.coefficients_ = np.linalg.lstsq(self._basis(middles), scores)[0]
        return self

    def predict(self, values: ArrayLike) -> np.ndarray:
        """Return the expected metric.

        Parameters
        ----------
        values : array-like
            Values of the variable. Beyond those that cross-validation met, the curve stays at its nearest end.

        Returns
        -------
        ndarray
            The metric, in the shape of `values`. It is NaN where they are missing.
        """
        values = np.asarray(values, np.float64)
        is_known = np.isfinite(values)
        curve = np.full(values.shape, np.nan)
        if is_known.any():
            curve[is_known] = self._basis(values[is_known].clip(*self.range_)) @ self.coefficients_
        return np.sqrt(curve.clip(0)) if self._fits_squares else curve

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the windows and the fitted curve.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        ax = axes_or_new(ax)
        label = f"windows of {self.window} rows"
        ax.scatter(self.windows_[self.variable], self.windows_[self.metric], s=8, color="0.65", label=label)
        values = np.linspace(*self.range_, 200)
        ax.plot(values, self.predict(values), linewidth=2, label=f"{self.curve} fit")
        ax.set(xlabel=AXIS_LABELS[self.variable], ylabel=self.metric.upper())
        ax.legend(frameon=False)
        return ax

    @property
    def _fits_squares(self) -> bool:
        return self.through_squares and self.metric == "rmse"

    def _score_windows(self, observed: np.ndarray, predicted: np.ndarray, values: np.ndarray) -> pd.DataFrame:
        """Return the middle value and the metric of each window, along rows that are sorted by `values`."""
        metric = METRICS[self.metric]
        observed_windows = sliding_window_view(observed, self.window)
        predicted_windows = sliding_window_view(predicted, self.window)
        scores = [metric(*pair) for pair in zip(observed_windows, predicted_windows, strict=True)]
        first_middle = (self.window - 1) // 2
        middles = values[first_middle : first_middle + len(scores)]
        return pd.DataFrame({self.variable: middles, self.metric: scores}).dropna()

    def _basis(self, values: np.ndarray) -> np.ndarray:
        """Return the curve's basis functions at `values`, of shape (n_values, n_coefficients)."""
        from scipy.interpolate import BSpline

        if self.curve == "monotone":
            knots = np.pad(np.linspace(*self.range_, N_SPLINES - 2), 3, mode="edge")
            return BSpline.design_matrix(values, knots, 3).toarray()
        if self.curve == "log":
            values = np.log(values)
        return np.column_stack([np.ones(len(values)), values])

    def _summary(self) -> Summary:
        values = np.linspace(*self.range_, 5) if hasattr(self, "range_") else np.empty(0)
        table = pd.DataFrame({self.metric: self.predict(values)}, pd.Index(values.round(3), name=self.variable))
        return Summary("xsoilcnn.ErrorProfile", {"Curve": f"{self.curve}, windows of {self.window} rows"}, table)


def _sort_complete_rows(
    observed: ArrayLike, predicted: ArrayLike, values: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the three series without their incomplete rows, in the order of `values`."""
    series = np.array([observed, predicted, values], np.float64)
    observed, predicted, values = series[:, np.isfinite(series).all(axis=0)]
    order = np.argsort(values, kind="stable")
    return observed[order], predicted[order], values[order]


def _fit_monotone_spline(basis: np.ndarray, scores: np.ndarray, slope_sign: int, window: int) -> np.ndarray:
    """Return the coefficients of a B-spline that only rises, or only falls if `slope_sign` is −1.

    Rising coefficients make a rising B-spline, so the unknowns are the first coefficient and the steps after it.
    """
    from scipy.optimize import lsq_linear

    n_steps = N_SPLINES - 1
    running_sum = np.triu(np.ones((N_SPLINES, N_SPLINES))).T
    # A penalty on the steps smooths the curve. It grows with the window, because overlapping windows repeat each row.
    penalty = 2 * np.sqrt(window) * np.eye(N_SPLINES)[1:]
    design_matrix = np.vstack([basis @ running_sum, penalty])
    response = np.r_[slope_sign * scores, np.zeros(n_steps)]
    lower_bounds = [-np.inf] + [0] * n_steps
    steps = lsq_linear(design_matrix, response, (lower_bounds, np.inf), "bvls").x
    return slope_sign * running_sum @ steps
