"""The search over numbers of components and covariance families, and the choice by BIC."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import dask
import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float, as_integer, join_names
from xsoilcnn._core.display import axes_or_new
from xsoilcnn._core.workers import as_one_key
from xsoilcnn.mixtures.covariances import FAMILIES, choose_families, count_parameters, same_model
from xsoilcnn.mixtures.hierarchy import starting_partitions
from xsoilcnn.mixtures.mixture import Data, Fit, Mixture, Moments, run_em

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# Mixtures that fit the rounding of the data, and not the soil.
#
# SoilGrids gives pH in steps of 0.1, and a whole district may have six values. Thin components that each sit on one of
# them beat every honest model by thousands in BIC, without ever being singular to machine precision.


def rounding_covariance(columns: np.ndarray, groups: Iterable[list[int]] = ()) -> np.ndarray:
    """The least covariance that (feature, row) values can resolve. It is 0 for a feature with few ties.

    A normal density with less variance than step² / 2π gives one recorded value a probability above 1. The features of
    each of `groups` were rounded together, as are the log-ratios of a texture that was judged by hand.
    """
    steps = np.array([_step(column[None]) for column in columns])
    for group in groups:
        steps[group] = np.maximum(steps[group], _step(columns[group]))
    return np.diag(np.minimum(steps**2 / (2 * np.pi), columns.var(axis=1) / 4))


def fits_rounding(mixture: Mixture, rounding: np.ndarray) -> bool:
    """Whether a component is thinner than `rounding` in some direction."""
    if mixture.n_components == 1 or not rounding.any():
        return False
    sizes = np.sqrt(np.einsum("kii->ki", mixture.covariances))
    spare = (mixture.covariances - rounding) / sizes[:, :, None] / sizes[:, None, :]
    return bool(np.linalg.eigvalsh(spare).min() < 0)


def _step(columns: np.ndarray) -> float:
    """The distance from the typical row's value to the next, if other rows share it. Two values are classes."""
    from scipy.spatial import KDTree

    # Arithmetic parts equal values: 20/40/40 and 19/38/38 are one texture.
    grain = 1e-6 * columns.std(axis=1).max() or 1.0
    distinct, counts = np.unique(np.rint(columns.T / grain) * grain, axis=0, return_counts=True)
    if len(distinct) <= 2 or 2 * np.sum(counts == 1) > counts.sum():
        return 0.0
    steps = np.where(counts > 1, KDTree(distinct).query(distinct, 2)[0][:, 1], 0)
    return float(np.median(np.repeat(steps, counts)))


Key = tuple[int, str]

HIERARCHY_ROWS = 2000
# The start holds a covariance for each of those rows: a gigabyte at the most features.
MAX_COMPONENTS, MAX_FEATURES = 100, 256
# mclust's start, and a fully sphered one. The first alone often cuts across parallel, elongated clusters.
SPHERING = (0.5, 1.0)
REFINED, REFINED_TOLERANCE = 5, 1e-8
VALUES_PER_PARAMETER = 2
GRADES = {2: "weak", 6: "positive", 10: "strong", np.inf: "very strong"}


def search_mixtures(
    rows: np.ndarray,
    n_components: int | Iterable[int],
    families: str | Iterable[str] | None,
    tolerance: float = 1e-5,
    random_state: int = 42,
    rounding: np.ndarray | None = None,
    least_rows: int = 0,
    intervals: bool = False,
) -> tuple[Mixture, pd.DataFrame]:
    """The best mixture of finite (row, feature) values, and the BIC of each (count, family); NaN if it has no fit.

    `rounding` is the least covariance that the data resolve. By default their ties tell. Where there is a choice of
    counts, a positive `least_rows` is what a component with a covariance of its own must win; any other must win one.
    With `intervals`, no component of one feature may win rows on both sides of another.
    """
    counts, names = as_counts(n_components), choose_families(families, *rows.shape)
    if rows.shape[1] > MAX_FEATURES:
        raise ValueError(
            f"A mixture of {rows.shape[1]} features is past the limit of {MAX_FEATURES}. Choose fewer variables, or "
            "reduce them to principal components, as soil_zones(pca=0.95) does."
        )
    tolerance = as_float("tol", tolerance, below=1, zero=False)
    data = Data(rows)
    # In sorted order, so that the order of the rows makes no difference.
    chosen = np.lexsort(data.columns)
    if len(chosen) > HIERARCHY_ROWS:
        chosen = np.random.default_rng(random_state).choice(chosen, HIERARCHY_ROWS, replace=False)
    starts = [dask.delayed(_starts)(data.columns[:, chosen], counts, power) for power in SPHERING]
    rounding = rounding_covariance(rows.T) if rounding is None else rounding
    fitter = as_one_key(_Fitter(data, rounding, counts[0], least_rows, intervals), "fitter")
    by_family = dask.compute(*(fitter.fit_family(name, starts, tolerance) for name in names))
    fits = {key: fit for own in by_family for key, fit in own.items()}

    # EM can stall several units of BIC short of its optimum, which is enough to decide between the leaders.
    refined: set[Key] = set()
    while True:
        bic = _bic_table(fits, counts, names)
        leaders = list(ranking(bic).index[:REFINED])
        if not leaders:
            raise ValueError(_why_none(rows, counts, names))
        if refined.issuperset(leaders[:2]):
            return fits[leaders[0]].mixture, bic
        due, tight = [key for key in leaders if key not in refined], min(tolerance, REFINED_TOLERANCE)
        fits.update(zip(due, dask.compute(*(fitter.fit(key[1], fits[key].moments, tight) for key in due)), strict=True))
        refined.update(due)


def as_counts(n_components: int | Iterable[int]) -> list[int]:
    given = n_components if isinstance(n_components, Iterable) else [n_components]
    counts = set()
    for count in given:
        if as_integer("A number of components", count) > MAX_COMPONENTS:
            raise ValueError(f"{count} components are past the limit of {MAX_COMPONENTS}. Try fewer, as range(1, 10).")
        counts.add(int(count))
    if not counts:
        raise ValueError("No number of components is given. Give one, or several such as range(1, 10).")
    return sorted(counts)


def ranking(bic: pd.DataFrame) -> pd.Series:
    """The distinct models' BIC by (count, family), best first."""
    entries = pd.Series(bic.to_numpy().ravel(), pd.MultiIndex.from_product([bic.index, bic.columns])).dropna()
    repeats = pd.Series([(count, same_model(family, count)) for count, family in entries.index]).duplicated()
    return entries[~repeats.to_numpy(bool)].sort_values(ascending=False, kind="stable")


def grade(gap: float) -> str:
    """The usual word for a difference in BIC (Kass and Raftery 1995).

    >>> grade(1.9), grade(2), grade(7), grade(25)
    ('weak', 'positive', 'strong', 'very strong')
    """
    return next(word for limit, word in GRADES.items() if gap < limit)


def _bic_table(fits: Mapping[Key, Fit | None], counts: Sequence[int], families: Sequence[str]) -> pd.DataFrame:
    found = {key: fit.mixture.bic for key, fit in fits.items() if fit}
    lines = [[found.get((count, family), np.nan) for family in families] for count in counts]
    return pd.DataFrame(lines, pd.Index(counts, name="n_components"), pd.Index(families, name="family"))


def _starts(subset: np.ndarray, counts: Sequence[int], sphering: float) -> list[Moments]:
    return [Moments.of(subset, labels) for labels in starting_partitions(subset.T, counts, sphering).values()]


@dataclass(frozen=True, eq=False)
class _Fitter:
    """With few rows, BIC would give each a component of its own. So counts above the `fewest` must earn their place."""

    data: Data
    rounding: np.ndarray
    fewest: int
    least_rows: int
    intervals: bool

    def fit(self, family: str, start: Moments, tolerance: float) -> Fit | None:
        """None if the fit is singular, or as good as."""
        fit = run_em(self.data, family, start, tolerance)
        if np.isnan(fit.mixture.loglik) or fits_rounding(fit.mixture, self.rounding):
            return None
        must_earn = self.least_rows and len(start.counts) > self.fewest
        if not (must_earn or self.intervals):
            return fit
        won = fit.mixture.membership(self.data.columns + self.data.centre[:, None]).component.astype(int)
        sizes = np.bincount(won, minlength=len(start.counts))
        # A wide component can take both tails, which would put clean soil in the highest zone.
        if self.intervals and np.count_nonzero(np.diff(won[self.data.columns[0].argsort()])) >= np.count_nonzero(sizes):
            return None
        return None if must_earn and sizes.min() < (self.least_rows if "V" in family else 1) else fit

    def fit_family(self, family: str, starts: Sequence[list[Moments]], tolerance: float) -> dict[Key, Fit]:
        """For each count, the better of its fits."""
        best: dict[Key, Fit] = {}
        for start in chain.from_iterable(starts):
            key = count, _ = len(start.counts), family
            parameters = count_parameters(family, *start.means.shape)
            if count > self.fewest and parameters * VALUES_PER_PARAMETER > self.data.columns.size:
                continue
            fit = self.fit(family, start, tolerance)
            if fit and (key not in best or fit.mixture.loglik > best[key].mixture.loglik):
                best[key] = fit
        return best


def _why_none(rows: np.ndarray, counts: Sequence[int], families: Sequence[str]) -> str:
    distinct = len(np.unique(rows, axis=0))
    if distinct <= counts[0]:
        return (
            f"{counts[0]} component(s) need more than {counts[0]} distinct rows, and the data have {distinct}. "
            "Ask for fewer, or give more rows."
        )
    return (
        f"Every fit of {join_names(counts)} component(s) in {join_names(families)} is singular, on {len(rows)} rows of "
        f"{rows.shape[1]} features. Allow fewer components or simpler families such as 'EII', and leave out features "
        "that are constant, take few values or follow from others."
    )


def plot_bic(bic: pd.DataFrame, ax: "Axes | None") -> "Axes":
    """Families that differ only in volume share a colour."""
    ax = axes_or_new(ax)
    for family, column in bic.items():
        pair, variable = divmod(FAMILIES.index(str(family).ljust(3, "I")), 2)
        ax.plot(column, color=f"C{pair}", linestyle="-" if variable else "--", marker="o", markersize=3, label=family)
    (count, family), best = next(iter(ranking(bic).items()))
    ax.plot(count, best, "o", markersize=12, markerfacecolor="none", color="black")
    ax.set(xlabel="Components", ylabel="BIC (larger is better)", xticks=bic.index, title=f"Best: {family} with {count}")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    return ax
