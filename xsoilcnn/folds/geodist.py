"""`geodist`: do the folds test a model at the distances that its map faces?"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import Summarised, Summary, axes_or_new
from xsoilcnn.folds.base import Resampling, plan_for
from xsoilcnn.folds.domain import SpaceName, lay_out
from xsoilcnn.folds.matching import wasserstein
from xsoilcnn.samples.dataset import Samples

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAP = "prediction to sample"


@dataclass(frozen=True, eq=False, repr=False)
class Distances(Summarised):
    """Nearest-neighbour distances, in metres or in standardised predictors.

    Attributes
    ----------
    sample_to_sample
        From each sample to the nearest other, as random folds would test.
    prediction_to_sample
        From each point of the domain to the nearest sample, as the map faces.
    cv, test
        From each validated row, in the samples' order, or each test row, to its nearest training row.
    """

    sample_to_sample: np.ndarray
    prediction_to_sample: np.ndarray
    cv: np.ndarray
    test: np.ndarray
    unit: str

    @property
    def table(self) -> pd.DataFrame:
        """Each kind's quartiles, and W: the area between its distribution and the map's. Lower is closer."""
        lines = {
            kind: [len(values), *np.quantile(values, [0.25, 0.5, 0.75]), wasserstein(values, self.prediction_to_sample)]
            for kind, values in self._kinds().items()
        }
        return pd.DataFrame.from_dict(lines, orient="index", columns=["n", "q25", "median", "q75", "W"])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the distribution functions. Good folds follow the map's curve."""
        ax = axes_or_new(ax)
        for kind, values in self._kinds().items():
            style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if kind == MAP else {}
            ax.ecdf(values, label=kind if kind == MAP else f"{kind} (W = {self.table.W[kind]:.4g})", **style)
        ax.set(xlabel=f"Distance to the nearest training sample ({self.unit})", ylabel="Share at or below")
        ax.legend(frameon=False)
        return ax

    def _kinds(self) -> dict[str, np.ndarray]:
        kinds = {MAP: self.prediction_to_sample, "sample to sample": self.sample_to_sample}
        return {kind: values for kind, values in (kinds | {"cv": self.cv, "test": self.test}).items() if len(values)}

    def _summary(self) -> Summary:
        return Summary("xsoilcnn.Distances", {"Unit": self.unit}, self.table)


def geodist(
    samples: xr.Dataset,
    domain: Any,
    resampling: Resampling | None = None,
    *,
    space: SpaceName = "geographic",
    n_points: int = 2000,
) -> Distances:
    """Compare the distances between samples, within folds, and from the map to the samples.

    `domain`, `space` and `n_points` are as in `KNNDM`. `resampling` is a design or its plan.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=1)
    >>> w = [geodist(samples, cube, design).table.W["cv"] for design in (xs.KNNDM(cube), xs.SpatialCV())]
    >>> bool(w[0] < w[1])
    True
    """
    from scipy.spatial import KDTree

    rows = Samples(samples)
    layout = lay_out(rows, domain, space, as_integer("n_points", n_points))
    points, cv, test = layout.samples, np.empty(0), np.empty(0)
    between = layout.space.distance(KDTree(points).query(points, [2])[0][:, 0])
    if resampling is not None:
        plan = plan_for(samples, resampling)
        cv = np.concatenate([layout.nearest(points[held], train) for train, held in plan.folds])
        cv, test = cv[np.argsort(plan.validated)], layout.nearest(points[plan.test], plan.final)
    to_samples = layout.nearest(layout.prediction, np.arange(len(rows)))
    return Distances(between, to_samples, cv, test, "m" if space == "geographic" else "standard deviations")
