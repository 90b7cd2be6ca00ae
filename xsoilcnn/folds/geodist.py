"""A check of whether the folds test a model at the distances that its map faces."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import Summarised, Summary, axes_or_new
from xsoilcnn.folds.base import Resampling, resolve_plan
from xsoilcnn.folds.domain import SpaceName, embed_samples_and_domain
from xsoilcnn.folds.matching import wasserstein
from xsoilcnn.samples.dataset import Samples

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The kind of distance that the others are compared with.
MAP_KIND = "prediction to sample"


@dataclass(frozen=True, eq=False, repr=False)
class Distances(Summarised):
    """Nearest-neighbour distances, in metres or in standardised predictors.

    Attributes
    ----------
    sample_to_sample : ndarray of shape (n_samples,)
        From each sample to the nearest other, as random folds would test.
    prediction_to_sample : ndarray of shape (n_points,)
        From each point of the domain to the nearest sample, as the map faces.
    cv, test : ndarray
        From each validated row, in the samples' order, or each test row, to its nearest training row.
    unit : str
        "m" or "standard deviations".
    """

    sample_to_sample: np.ndarray
    prediction_to_sample: np.ndarray
    cv: np.ndarray
    test: np.ndarray
    unit: str

    @property
    def table(self) -> pd.DataFrame:
        """The count, the quartiles and W of each kind of distance.

        W is the area between its distribution function and the map's. Lower is closer.
        """
        rows = {}
        for kind, distances in self._by_kind().items():
            quartiles = np.quantile(distances, [0.25, 0.5, 0.75])
            rows[kind] = [len(distances), *quartiles, wasserstein(distances, self.prediction_to_sample)]
        return pd.DataFrame.from_dict(rows, orient="index", columns=["n", "q25", "median", "q75", "W"])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the distribution functions. Good folds follow the map's curve.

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
        mismatch = self.table.W
        for kind, distances in self._by_kind().items():
            if kind == MAP_KIND:
                ax.ecdf(distances, label=kind, color="black", linewidth=2.5)
            else:
                ax.ecdf(distances, label=f"{kind} (W = {mismatch[kind]:.4g})")
        ax.set(xlabel=f"Distance to the nearest training sample ({self.unit})", ylabel="Share at or below")
        ax.legend(frameon=False)
        return ax

    def _by_kind(self) -> dict[str, np.ndarray]:
        """Return each kind of distance that there is, by its label."""
        kinds = {
            MAP_KIND: self.prediction_to_sample,
            "sample to sample": self.sample_to_sample,
            "cv": self.cv,
            "test": self.test,
        }
        return {kind: distances for kind, distances in kinds.items() if len(distances)}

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
    """Compare the distances between samples, between folds, and from the map to the samples.

    Parameters
    ----------
    samples : xarray.Dataset
        Samples from ``cube.dsm.prepare`` or `from_table`.
    domain : xarray.Dataset, xarray.DataArray, GeoDataFrame, geometry, table or path
        Where the map predicts: a cube, polygons or points, or a file of polygons or points. Points are used as
        they are.
    resampling : Design, FoldPlan or iterable of (train, validation), optional
        The folds to measure. Without it, there are no distances for folds or a test set.
    space : {"geographic", "feature"}, default "geographic"
        "feature" measures distances between standardised predictors, which `domain` must then hold.
    n_points : int, default 2000
        About how many points are spread over a cube or polygons.

    Returns
    -------
    Distances
        The distances of each kind, with a table and a plot that compare them.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=1)
    >>> matched = xs.geodist(samples, cube, xs.KNNDM(cube))
    >>> blocked = xs.geodist(samples, cube, xs.SpatialCV())
    >>> bool(matched.table.W["cv"] < blocked.table.W["cv"])
    True
    """
    from scipy.spatial import KDTree

    view = Samples(samples)
    embedding = embed_samples_and_domain(view, domain, space, as_integer("n_points", n_points))
    points = embedding.samples
    # The nearest neighbour of a sample is the sample itself, so the second is taken.
    to_second_neighbour, _ = KDTree(points).query(points, [2])

    cv = np.empty(0)
    test = np.empty(0)
    if resampling is not None:
        plan = resolve_plan(samples, resampling)
        by_fold = [embedding.nearest_distance(points[validation], train) for train, validation in plan.folds]
        cv = np.concatenate(by_fold)[np.argsort(plan.validated)]
        test = embedding.nearest_distance(points[plan.test], plan.final)
    return Distances(
        sample_to_sample=embedding.space.to_ground_distance(to_second_neighbour[:, 0]),
        prediction_to_sample=embedding.nearest_distance(embedding.domain, np.arange(len(view))),
        cv=cv,
        test=test,
        unit="m" if space == "geographic" else "standard deviations",
    )
