"""How a model's error grows with a place's unfamiliarity."""

from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_integer, require_choice
from xsoilcnn._core.display import Summarised, Summary, axes_or_new
from xsoilcnn.evaluation.metrics import METRICS
from xsoilcnn.evaluation.ranking import direction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Variable = Literal["di", "lpd", "distance"]
Curve = Literal["monotone", "linear", "log"]

LABELS = {"di": "Dissimilarity index", "lpd": "Local point density", "distance": "Distance to a training point (m)"}
BASIS_SIZE = 6


class ErrorProfile(Summarised):
    """A metric in a moving window along DI, LPD or distance, and a curve through it.

    Get one from ``model.error_profile()`` or ``applicability.error_profile(...)``, and map it with
    ``cube.dsm.aoa(..., errors=profile)``.

    Parameters
    ----------
    window
        The rows in each window.
    curve
        "monotone" is a spline on which the metric can only worsen with DI or distance, or improve with LPD.
        "linear" is a line, and "log" a line in the logarithm of the LPD.
    through_squares
        For RMSE, fit the curve to the windows' mean squares, and take its root. False fits their RMSE, as CAST
        does, which understates it: by nearly half for a skewed target.

    Attributes
    ----------
    windows_
        Each complete window's middle value and metric.

    Examples
    --------
    >>> di = np.linspace(0, 1, 50)
    >>> ErrorProfile(metric="mae", curve="linear").fit(2 * di, 0 * di, di).predict([0.25, 9]).round(2).tolist()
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
        self.variable, self.metric, self.window, self.curve = variable, metric, window, curve
        self.through_squares = through_squares
        # The threshold of the DI that it was fitted on, if that is known.
        self.threshold_: float | None = None

    def fit(self, observed: ArrayLike, predicted: ArrayLike, values: ArrayLike) -> "ErrorProfile":
        """Take cross-validated predictions, and the variable's `values` as their folds saw them."""
        from scipy.optimize import lsq_linear

        require_choice("variable", self.variable, get_args(Variable))
        require_choice("curve", self.curve, get_args(Curve) if self.variable == "lpd" else ["monotone", "linear"])
        rises = -direction(self.metric) * (-1 if self.variable == "lpd" else 1)
        rows = np.array([observed, predicted, values], np.float64)
        rows = rows[:, np.isfinite(rows).all(axis=0)]
        truth, estimate, along = rows[:, np.argsort(rows[2], kind="stable")]
        if len(along) < as_integer("window", self.window, 2) + BASIS_SIZE or np.ptp(along) == 0:
            raise ValueError(f"{len(along)} rows, or their spread in {self.variable}, are too little for a profile.")
        pairs = zip(*(sliding_window_view(series, self.window) for series in (truth, estimate)), strict=True)
        scores = [METRICS[self.metric](*pair) for pair in pairs]
        middles = along[(self.window - 1) // 2 :][: len(scores)]
        self.windows_ = pd.DataFrame({self.variable: middles, self.metric: scores}).dropna()
        self.range_ = float(along[0]), float(along[-1])
        x, y = self.windows_.to_numpy().T
        basis, y = self._basis(x), y**2 if self._on_squares else y
        if self.curve == "monotone":
            # Rising coefficients make a rising B-spline. The penalty on their steps smooths it, and grows
            # with the window because overlapping windows repeat each row.
            steps = np.triu(np.ones((BASIS_SIZE, BASIS_SIZE))).T
            design = np.vstack([basis @ steps, 2 * np.sqrt(self.window) * np.eye(BASIS_SIZE)[1:]])
            limits = ([-np.inf] + [0] * (BASIS_SIZE - 1), np.inf)
            self.coefficients_ = (
                rises * steps @ lsq_linear(design, np.r_[rises * y, np.zeros(BASIS_SIZE - 1)], limits, "bvls").x
            )
        else:
            self.coefficients_ = np.linalg.lstsq(basis, y)[0]
        return self

    def predict(self, values: ArrayLike) -> np.ndarray:
        """The expected metric. Beyond the values that cross-validation met, it stays at the nearest end."""
        values = np.asarray(values, np.float64)
        known, result = np.isfinite(values), np.full(values.shape, np.nan)
        if known.any():
            result[known] = self._basis(values[known].clip(*self.range_)) @ self.coefficients_
        return np.sqrt(result.clip(0)) if self._on_squares else result

    @property
    def _on_squares(self) -> bool:
        return self.through_squares and self.metric == "rmse"

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        ax, along = axes_or_new(ax), np.linspace(*self.range_, 200)
        ax.scatter(
            self.windows_[self.variable],
            self.windows_[self.metric],
            s=8,
            color="0.65",
            label=f"windows of {self.window} rows",
        )
        ax.plot(along, self.predict(along), linewidth=2, label=f"{self.curve} fit")
        ax.set(xlabel=LABELS[self.variable], ylabel=self.metric.upper())
        ax.legend(frameon=False)
        return ax

    def _basis(self, values: np.ndarray) -> np.ndarray:
        from scipy.interpolate import BSpline

        if self.curve != "monotone":
            return np.column_stack([np.ones(len(values)), np.log(values) if self.curve == "log" else values])
        knots = np.pad(np.linspace(*self.range_, BASIS_SIZE - 2), 3, mode="edge")
        return BSpline.design_matrix(values, knots, 3).toarray()

    def _summary(self) -> Summary:
        along = np.linspace(*self.range_, 5) if hasattr(self, "range_") else np.empty(0)
        table = pd.DataFrame({self.metric: self.predict(along)}, pd.Index(along.round(3), name=self.variable))
        return Summary("xsoilcnn.ErrorProfile", {"Curve": f"{self.curve}, windows of {self.window} rows"}, table)
