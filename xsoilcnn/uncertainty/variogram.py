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

# Classes of distance grow by √2, up to this share of the points' diagonal.
CLASSES, REACH = 40, 0.6
MIN_PAIRS, MAX_POINTS = 30, 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Variogram(Summarised):
    """A nugget plus Gaussian structures, sill · (1 − exp(−(distance / range)²)). Distances are in metres.

    Sums of these can follow any isotropic variogram that holds in three dimensions, such as an exponential one,
    and so hold on the globe too.

    Attributes
    ----------
    table
        By class of distance: the `pairs` of points, their mean `distance`, and their `semivariance`.
    subject
        What the values are.
    """

    table: pd.DataFrame
    nugget: float
    sills: np.ndarray
    ranges: np.ndarray
    subject: str

    @classmethod
    def fit(cls, points: np.ndarray, values: np.ndarray, subject: str = "values") -> "Variogram":
        """Take (point, axis) coordinates in metres, and a value at each."""
        from scipy.optimize import nnls

        chosen = np.random.default_rng(0).permutation(len(values))[:MAX_POINTS]
        table = _empirical(points[chosen], values[chosen])
        if len(table) < 3:
            raise ValueError(
                f"The {subject} lie at too few places for a variogram: it needs three classes of distance with "
                f"{MIN_PAIRS} pairs each, and they give {len(table)}. Train on more profiles."
            )
        pairs, distance, semivariance = table.to_numpy(np.float64).T
        ranges = distance[distance > 0]
        design = np.column_stack([np.ones(len(table)), _rise(distance, ranges)])
        # Pairs share their points, so a class never tells more than the points themselves do.
        precision, fitted = (1 / pairs + 1 / len(chosen)) ** -0.5, np.ones(len(table))
        for _ in range(3):
            weights = precision / np.maximum(fitted, 0.05 * fitted.max() or 1.0)
            sills = nnls(design * weights[:, None], semivariance * weights, maxiter=100 * CLASSES)[0]
            fitted = design @ sills
        used = sills[1:] > 0
        return cls(table, float(sills[0]), sills[1:][used], ranges[used], subject)

    def __call__(self, distance: ArrayLike) -> np.ndarray:
        """The model's semivariance between two different points."""
        return self.nugget + _rise(np.asarray(distance, np.float64), self.ranges) @ self.sills

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        ax, table = axes_or_new(ax), self.table
        distance = np.geomspace(0.7 * table.distance[table.distance > 0].min(), 1.2 * table.distance.max(), 200)
        sizes = 8 + 60 * np.sqrt(table.pairs / table.pairs.max())
        # Pairs at one place go to the left edge of the logarithmic axis.
        kilometres = table.distance.clip(distance[0]) / 1000
        ax.scatter(kilometres, table.semivariance, sizes, label="classes, sized by their pairs", zorder=3)
        ax.plot(distance / 1000, self(distance), color="black", linewidth=1, label="fitted model")
        ax.set(xlabel="Distance (km)", ylabel="Semivariance", title=escape_mathtext(f"Variogram of the {self.subject}"))
        ax.set(xscale="log", ylim=(0, 1.15 * table.semivariance.max() or 1))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.legend(frameon=False, loc="lower right")
        return ax

    def _summary(self) -> Summary:
        structures = [
            f"{format_number(sill)} at {format_number(far / 1000)} km"
            for sill, far in zip(self.sills, self.ranges, strict=True)
        ]
        facts = {"Of": self.subject, "Nugget": format_number(self.nugget), "Sills": ", ".join(structures) or "none"}
        return Summary("xsoilcnn.Variogram", facts, self.table.assign(fitted=self(self.table.distance)))


def _rise(distance: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    return -np.expm1(-((distance[..., None] / ranges) ** 2))


def _empirical(points: np.ndarray, values: np.ndarray) -> pd.DataFrame:
    squared_edges = (REACH * np.linalg.norm(np.ptp(points, axis=0))) ** 2 / 2.0 ** np.arange(CLASSES)
    classes, pending = [], np.zeros(3)
    for sums in _pair_sums(points, values, squared_edges)[::-1]:
        pending = pending + sums
        if pending[0] >= MIN_PAIRS:
            classes.append((int(pending[0]), *(pending[1:] / pending[0])))
            pending = np.zeros(3)
    return pd.DataFrame(classes, columns=["pairs", "distance", "semivariance"])


@kernel
def _pair_sums(points: np.ndarray, values: np.ndarray, squared_edges: np.ndarray) -> np.ndarray:
    """Pairs, distances and half squared differences, summed below each of the falling edges and above the next."""
    sums = np.zeros((len(squared_edges), 3))
    for i in range(len(values)):
        for j in range(i):
            squared, k = 0.0, -1
            for axis in range(points.shape[1]):
                squared += (points[i, axis] - points[j, axis]) ** 2
            while k + 1 < len(squared_edges) and squared <= squared_edges[k + 1]:
                k += 1
            if k >= 0:
                sums[k, 0] += 1
                sums[k, 1] += np.sqrt(squared)
                sums[k, 2] += (values[i] - values[j]) ** 2 / 2
    return sums
