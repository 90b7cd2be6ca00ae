"""How errors differ with distance: an empirical variogram, and the nested model fitted to it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.display import Summarised, Summary, axes_or_new, escape_mathtext, format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Classes of distance grow by √2, up to this share of the diagonal of the points' bounding box.
N_CLASSES = 40
MAX_DISTANCE_SHARE = 0.6
# A class with fewer pairs is merged into the next.
MIN_PAIRS = 30
# The work grows with the square of the number of points.
MAX_POINTS = 10_000
N_REWEIGHTINGS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Variogram(Summarised):
    """A variogram model, from ``model.variogram``: a nugget plus Gaussian structures.

    Each structure adds sill · (1 − exp(−(distance / range)²)). Sums of these can follow any isotropic variogram that
    holds in three dimensions, such as an exponential one, and so they hold on the globe too. Call the variogram with
    distances in metres to get its semivariance.

    Attributes
    ----------
    table : pandas.DataFrame
        For each class of distance: its number of `pairs` of points, their mean `distance`, and their `semivariance`.
    nugget : float
        The semivariance of two points at one place.
    sills, ranges : ndarray of shape (n_structures,)
        Each structure's sill, and its range in metres.
    subject : str
        What the values are, in words.
    """

    table: pd.DataFrame
    nugget: float
    sills: np.ndarray
    ranges: np.ndarray
    subject: str

    @classmethod
    def fit(cls, points: np.ndarray, values: np.ndarray, subject: str = "values") -> "Variogram":
        """Fit a variogram to values at points. Of more than 10,000 points, a fixed random sample is used.

        Parameters
        ----------
        points : ndarray of shape (n_points, n_axes)
            Cartesian coordinates, in metres.
        values : ndarray of shape (n_points,)
            The value at each point.
        subject : str, default "values"
            What the values are, for titles and messages.

        Returns
        -------
        Variogram
            The fitted model, with its empirical table.
        """
        sample = np.random.default_rng(0).permutation(len(values))[:MAX_POINTS]
        table = _empirical_variogram(points[sample], values[sample])
        if len(table) < 3:
            raise ValueError(
                f"The {subject} lie at too few places for a variogram: it needs three classes of distance with "
                f"{MIN_PAIRS} pairs each, and they give {len(table)}. Train on more profiles."
            )
        nugget, sills, ranges = _fit_structures(table, len(sample))
        return cls(table, nugget, sills, ranges, subject)

    def __call__(self, distance: ArrayLike) -> np.ndarray:
        """Return the model's semivariance between two different points.

        Parameters
        ----------
        distance : array-like
            Distances of any shape, in metres.

        Returns
        -------
        ndarray
            The semivariance at each distance.
        """
        return self.nugget + _gaussian_structures(np.asarray(distance, np.float64), self.ranges) @ self.sills

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the empirical semivariances and the fitted model against distance.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is made.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        ax = axes_or_new(ax)
        table = self.table
        metres = np.geomspace(0.7 * table.distance[table.distance > 0].min(), 1.2 * table.distance.max(), 200)
        # Pairs at one place go to the left edge of the logarithmic axis.
        class_metres = table.distance.clip(metres[0])
        marker_sizes = 8 + 60 * np.sqrt(table.pairs / table.pairs.max())
        ax.scatter(
            class_metres / 1000, table.semivariance, marker_sizes, label="classes, sized by their pairs", zorder=3
        )
        ax.plot(metres / 1000, self(metres), color="black", linewidth=1, label="fitted model")
        ax.set(xlabel="Distance (km)", ylabel="Semivariance", title=escape_mathtext(f"Variogram of the {self.subject}"))
        ax.set(xscale="log", ylim=(0, 1.15 * table.semivariance.max() or 1))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.legend(frameon=False, loc="lower right")
        return ax

    def _summary(self) -> Summary:
        structures = [
            f"{format_number(sill)} at {format_number(metres / 1000)} km"
            for sill, metres in zip(self.sills, self.ranges, strict=True)
        ]
        facts = {"Of": self.subject, "Nugget": format_number(self.nugget), "Sills": ", ".join(structures) or "none"}
        return Summary("xsoilcnn.Variogram", facts, self.table.assign(fitted=self(self.table.distance)))


def _gaussian_structures(distance: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return the share of its sill that each structure reaches at each distance, of shape (..., n_structures)."""
    return -np.expm1(-((distance[..., None] / ranges) ** 2))


def _fit_structures(table: pd.DataFrame, n_points: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the nugget, the sills and the ranges that fit an empirical variogram.

    Each class offers a structure with its distance as the range. Non-negative least squares keeps a few of them.
    """
    from scipy.optimize import nnls

    n_pairs, distance, semivariance = table.to_numpy(np.float64).T
    ranges = distance[distance > 0]
    design = np.column_stack([np.ones(len(table)), _gaussian_structures(distance, ranges)])
    # Pairs share their points, so a class never tells more than the points themselves do.
    precision = (1 / n_pairs + 1 / n_points) ** -0.5
    modelled = np.ones(len(table))
    for _ in range(N_REWEIGHTINGS):
        # A class's noise grows with its semivariance.
        floor = 0.05 * modelled.max() or 1.0
        weights = precision / np.maximum(modelled, floor)
        coefficients, _ = nnls(design * weights[:, None], semivariance * weights, maxiter=100 * N_CLASSES)
        modelled = design @ coefficients
    sills = coefficients[1:]
    return float(coefficients[0]), sills[sills > 0], ranges[sills > 0]


def _empirical_variogram(points: np.ndarray, values: np.ndarray) -> pd.DataFrame:
    """Return `Variogram.table`, from the shortest distance to the longest."""
    max_distance = MAX_DISTANCE_SHARE * np.linalg.norm(np.ptp(points, axis=0))
    squared_edges = max_distance**2 / 2.0 ** np.arange(N_CLASSES)
    classes = []
    merged = np.zeros(3)
    for sums in _sum_pairs_by_class(points, values, squared_edges)[::-1]:
        merged += sums
        n_pairs, distance_sum, semivariance_sum = merged
        if n_pairs >= MIN_PAIRS:
            classes.append((int(n_pairs), distance_sum / n_pairs, semivariance_sum / n_pairs))
            merged = np.zeros(3)
    return pd.DataFrame(classes, columns=["pairs", "distance", "semivariance"])


@kernel
def _sum_pairs_by_class(points: np.ndarray, values: np.ndarray, squared_edges: np.ndarray) -> np.ndarray:
    """Return each class's number of pairs, and the sums of their distances and of half their squared differences.

    The edges fall, and class k holds the distances from edge k down to edge k + 1.
    """
    sums = np.zeros((len(squared_edges), 3))
    for i in range(len(values)):
        for j in range(i):
            squared_distance = 0.0
            for axis in range(points.shape[1]):
                squared_distance += (points[i, axis] - points[j, axis]) ** 2
            k = -1
            while k + 1 < len(squared_edges) and squared_distance <= squared_edges[k + 1]:
                k += 1
            if k >= 0:
                sums[k, 0] += 1
                sums[k, 1] += np.sqrt(squared_distance)
                sums[k, 2] += (values[i] - values[j]) ** 2 / 2
    return sums
