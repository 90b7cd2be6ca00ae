"""Search the numbers of components and the covariance families for the mixture with the best BIC."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from xsoilcnn._core.checks import as_float, as_integer, join_names
from xsoilcnn._core.workers import as_shared_task
from xsoilcnn.mixtures.bic import rank_models
from xsoilcnn.mixtures.covariances import choose_families, count_parameters
from xsoilcnn.mixtures.hierarchy import starting_partitions
from xsoilcnn.mixtures.mixture import CentredData, EMResult, Mixture, Moments, run_em
from xsoilcnn.mixtures.rounding import is_thinner_than_rounding, rounding_covariance

# The number of components, and the covariance family.
ModelKey = tuple[int, str]

MAX_COMPONENTS = 100
# The hierarchy compares all pairs of its rows, so it is built on a sample of at most so many.
MAX_HIERARCHY_ROWS = 2000
# The hierarchy holds a covariance for each of its rows, which is a gigabyte at this many features.
MAX_FEATURES = 256
# mclust's start, and a fully sphered one. The first alone often cuts across parallel, elongated clusters.
SPHERING_POWERS = (0.5, 1.0)
# EM can stall several units of BIC short of its optimum, which is enough to decide between the leading models. So many
# of them are run on to the tighter tolerance.
N_REFINED = 5
REFINED_TOLERANCE = 1e-8
# With fewer data values per parameter, BIC would give each of a few rows its own component.
MIN_VALUES_PER_PARAMETER = 2


def search_mixtures(
    rows: np.ndarray,
    n_components: int | Iterable[int],
    families: str | Iterable[str] | None,
    tolerance: float = 1e-5,
    random_state: int = 42,
    rounding: np.ndarray | None = None,
    min_component_rows: int = 0,
    require_intervals: bool = False,
) -> tuple[Mixture, pd.DataFrame]:
    """Fit a mixture for each number of components and each family, and choose the one with the largest BIC.

    Parameters
    ----------
    rows : ndarray of shape (n_rows, n_features)
        Finite values.
    n_components, families, tolerance, random_state
        As in `MixtureSearch`.
    rounding : ndarray of shape (n_features, n_features), optional
        The least covariance that the data resolve. By default it is estimated from their ties.
    min_component_rows : int
        If positive, a component must be the likeliest for so many rows where covariances vary, and otherwise for one.
        The lowest of `n_components` is exempt.
    require_intervals : bool
        For one feature: reject a fit in which a component is the likeliest on both sides of another.

    Returns
    -------
    mixture : Mixture
        The best.
    bic : DataFrame
        The BIC by number of components and family, with NaN where there is no acceptable fit.
    """
    n_rows, n_features = rows.shape
    counts = as_component_counts(n_components)
    families = choose_families(families, n_rows, n_features)
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"A mixture of {n_features} features is past the limit of {MAX_FEATURES}. Choose fewer variables, or "
            "reduce them to principal components, as soil_zones(pca=0.95) does."
        )
    tolerance = as_float("tol", tolerance, below=1, allow_zero=False)
    if rounding is None:
        rounding = rounding_covariance(rows.T)

    data = CentredData(rows)
    starts = _delayed_starts(data, counts, random_state)
    fitter = as_shared_task(_Fitter(data, rounding, counts[0], min_component_rows, require_intervals), "fitter")
    fits: dict[ModelKey, EMResult] = {}
    for family_fits in dask.compute(*(fitter.fit_family(family, starts, tolerance) for family in families)):
        fits.update(family_fits)

    # Refining changes the ranking, so it goes on until the best two models are both refined.
    refined: set[ModelKey] = set()
    while fits:
        bic = _bic_table(fits, counts, families)
        leaders = list(rank_models(bic).index[:N_REFINED])
        if refined.issuperset(leaders[:2]):
            return fits[leaders[0]].mixture, bic
        unrefined = {model: fits.pop(model) for model in leaders if model not in refined}
        fits.update(_refine(fitter, unrefined, min(tolerance, REFINED_TOLERANCE)))
        refined.update(unrefined)
    raise ValueError(_no_fit_message(rows, counts, families))


def as_component_counts(n_components: int | Iterable[int]) -> list[int]:
    """Check one or several numbers of components, and return them sorted and without repeats."""
    requested = n_components if isinstance(n_components, Iterable) else [n_components]
    counts = set()
    for count in requested:
        if as_integer("A number of components", count) > MAX_COMPONENTS:
            raise ValueError(f"{count} components are past the limit of {MAX_COMPONENTS}. Try fewer, as range(1, 10).")
        counts.add(int(count))
    if not counts:
        raise ValueError("No number of components is given. Give one, or several such as range(1, 10).")
    return sorted(counts)


@dataclass(frozen=True, eq=False)
class _Fitter:
    """Runs EM on one set of data, and rejects degenerate fits. `search_mixtures` describes the options.

    Some checks spare a mixture of `lowest_count` components, the fewest that were asked for, so that there is a result.
    """

    data: CentredData
    rounding: np.ndarray
    lowest_count: int
    min_component_rows: int
    require_intervals: bool

    def fit_family(self, family: str, starts: Sequence[list[Moments]], tolerance: float) -> dict[ModelKey, EMResult]:
        """Fit one family from all the starts, and return the likeliest fit for each number of components."""
        best: dict[ModelKey, EMResult] = {}
        for start in chain.from_iterable(starts):
            n_components, n_features = start.means.shape
            n_values_needed = MIN_VALUES_PER_PARAMETER * count_parameters(family, n_components, n_features)
            if n_components > self.lowest_count and n_values_needed > self.data.columns.size:
                continue
            result = self.fit(family, start, tolerance)
            if result is None:
                continue
            model = (n_components, family)
            if model not in best or result.mixture.loglik > best[model].mixture.loglik:
                best[model] = result
        return best

    def fit(self, family: str, start: Moments, tolerance: float) -> EMResult | None:
        """Run EM from one start. Return None if the fit is degenerate."""
        result = run_em(self.data, family, start, tolerance)
        return None if self._is_degenerate(result.mixture) else result

    def _is_degenerate(self, mixture: Mixture) -> bool:
        if np.isnan(mixture.loglik) or is_thinner_than_rounding(mixture, self.rounding):
            return True
        must_check_sizes = self.min_component_rows > 0 and mixture.n_components > self.lowest_count
        if not (must_check_sizes or self.require_intervals):
            return False

        labels = mixture.membership(self.data.columns + self.data.centre[:, None]).component.astype(int)
        sizes = np.bincount(labels, minlength=mixture.n_components)
        if self.require_intervals:
            # A wide component can take both tails, which would put clean soil in the highest zone.
            labels_by_value = labels[self.data.columns[0].argsort()]
            n_intervals = 1 + np.count_nonzero(np.diff(labels_by_value))
            if n_intervals > np.count_nonzero(sizes):
                return True
        min_size = self.min_component_rows if "V" in mixture.family else 1
        return must_check_sizes and sizes.min() < min_size


def _delayed_starts(data: CentredData, counts: Sequence[int], random_state: int) -> list[Delayed]:
    """Return a task for each of the `SPHERING_POWERS`, which gives a start for each number of components."""
    # Sorted, so that the order of the rows makes no difference.
    sample = np.lexsort(data.columns)
    if len(sample) > MAX_HIERARCHY_ROWS:
        sample = np.random.default_rng(random_state).choice(sample, MAX_HIERARCHY_ROWS, replace=False)
    return [dask.delayed(_starting_moments)(data.columns[:, sample], counts, power) for power in SPHERING_POWERS]


def _starting_moments(columns: np.ndarray, counts: Sequence[int], sphering: float) -> list[Moments]:
    partitions = starting_partitions(columns.T, counts, sphering)
    return [Moments.from_partition(columns, labels) for labels in partitions.values()]


def _refine(fitter: Delayed, fits: Mapping[ModelKey, EMResult], tolerance: float) -> dict[ModelKey, EMResult]:
    """Run EM on from each of the `fits`, and return those that do not become degenerate."""
    tasks = [fitter.fit(fit.mixture.family, fit.moments, tolerance) for fit in fits.values()]
    results = dask.compute(*tasks)
    return {model: result for model, result in zip(fits, results, strict=True) if result is not None}


def _bic_table(fits: Mapping[ModelKey, EMResult], counts: Sequence[int], families: Sequence[str]) -> pd.DataFrame:
    scores = np.full((len(counts), len(families)), np.nan)
    for (count, family), fit in fits.items():
        scores[counts.index(count), families.index(family)] = fit.mixture.bic
    return pd.DataFrame(scores, pd.Index(counts, name="n_components"), pd.Index(families, name="family"))


def _no_fit_message(rows: np.ndarray, counts: Sequence[int], families: Sequence[str]) -> str:
    """Explain why no model could be fitted."""
    n_distinct = len(np.unique(rows, axis=0))
    if n_distinct <= counts[0]:
        return (
            f"{counts[0]} component(s) need more than {counts[0]} distinct rows, and the data have {n_distinct}. "
            "Ask for fewer, or give more rows."
        )
    return (
        f"Every fit of {join_names(counts)} component(s) in {join_names(families)} is singular, on {len(rows)} rows of "
        f"{rows.shape[1]} features. Allow fewer components or simpler families such as 'EII', and leave out features "
        "that are constant, take few values or follow from others."
    )
