"""The design of ``fit``: folds that resemble the map of a cube, in space and in time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.groups import number_groups, split_groups_evenly
from xsoilcnn.folds.base import Design, assign_blocks, automatic_block_size
from xsoilcnn.folds.map_cells import draw_map_cells
from xsoilcnn.folds.matching import wasserstein
from xsoilcnn.folds.nearest import draw_matched_rows
from xsoilcnn.folds.partition import Partition
from xsoilcnn.folds.place_folds import PlaceFolds, match_places
from xsoilcnn.folds.plan import Fold, FoldPlan
from xsoilcnn.folds.sites import Sites
from xsoilcnn.folds.time_folds import MIN_TRAINING_SHARE, TimeFolds, TimeMatcher
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.samples.dataset import Samples

DEFAULT_FOLDS = 5
FEWEST_FOLDS = 3
# Fewer are tried if the held-out rows lie this many times nearer than the map, and taken if they leave at most
# this part of the mismatch.
TOO_NEAR_RATIO = 1.2
MAX_MISMATCH_LEFT = 0.7
# Folds whose mean distance, or gap in time, is off the map's by more than this factor do not resemble it.
MAX_RATIO = 1.5
# Folds of dates alone validate every row. They are taken unless their mismatch in space exceeds that of the folds of
# places by this part of the map's own mean.
MAX_EXTRA_MISMATCH = 0.15


@dataclass(frozen=True, eq=False)
class MatchedCV(Design):
    """Folds that resemble the map of a cube, in space and in time. They are the default of ``cube.dsm.fit``.

    Held-out rows lie as far from their training rows as the cube's complete cells lie from the samples. This is the
    aim of `KNNDM`, but each region of the survey gets the size of cluster that serves the match best, and an evenly
    spread survey keeps near neighbours in different folds. It takes seconds for any survey, and reads only some tiles
    of a large cube. Where the cube's time steps lie away from the sampled dates, folds hold out dates too.

    The plan's ``design`` says how close the match is. Whether a target was measured counts, but never its value.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        The predictors that will be mapped, or a mask that is NaN outside the map.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    k : int, optional
        The number of folds. By default 5, or down to 3 where the survey has too few clusters to hold one out in each.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> plan = xs.MatchedCV(cube, test_frac=0).plan(samples)
    >>> plan.get_n_splits(), len(plan.validated)
    (5, 400)
    """

    name = "knndm"

    cube: xr.Dataset | xr.DataArray = field(repr=False)
    k: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k is not None:
            as_integer("k", self.k, 2)
        if not isinstance(self.cube, xr.Dataset | xr.DataArray):
            raise TypeError(
                f"MatchedCV needs the cube that you will map, not a {type(self.cube).__name__}. "
                "For polygons or points, use xs.KNNDM."
            )

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        cube = self.cube.to_dataset(name="mask") if isinstance(self.cube, xr.DataArray) else self.cube
        cells = draw_map_cells(samples, cube, self.rng("folds"))
        ground = Space(sites.crs)
        points = ground.embed(*samples.places.T)
        map_points = ground.embed(cells.x, cells.y)
        is_measured = ~np.isnan(samples.observed)
        places = sites.merge_dates()
        k = self.k or DEFAULT_FOLDS
        blocks = assign_blocks(places, automatic_block_size(places, k))

        def match(rows: np.ndarray, k: int, rng: np.random.Generator) -> PlaceFolds:
            groups = blocks[rows] if len(np.unique(blocks[rows])) >= k else places.site[rows]
            block_folds = split_groups_evenly(groups, k, rng)
            return match_places(points[rows], places.site[rows], is_measured[rows], map_points, block_folds, rng)

        def draw(rows: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
            return draw_matched_rows(places, rows, fraction, lambda k: match(rows, k, rng).fold_of_row)

        partition = self.reserve_rows(samples, places, draw)
        partition.require_groups(places.site, k, "sites", "Use fewer folds, or more points.")
        final = partition.final
        matched = match(final, k, self.rng("folds"))
        if self.k is None:
            matched = _with_fewer_folds_if_too_near(matched, lambda k: match(final, k, self.rng("folds")))
        folds = partition.folds_from_labels(matched.fold_of_row, matched.k)
        distances = matched.held_out_distances

        held_out = "places"
        when = ""
        times = _times_as_numbers(samples, cells.times)
        if times is not None:
            row_times, map_times, unit = times
            matcher = TimeMatcher(row_times[final], matched.fold_of_row, is_measured[final], map_times)
            by_time = matcher.best_folds(holds_out_places=False)
            date_folds = _without_shared_sites(replace(partition, sites=sites), by_time, is_measured)
            date_distances = _distances_to_training(points, date_folds)
            if by_time.holds_out_dates and _resembles_map(date_distances, matched):
                held_out = "dates"
                partition = replace(partition, sites=sites)
                folds = date_folds
                distances = date_distances
            else:
                by_time = matcher.best_folds(holds_out_places=True)
                held_out = "places and dates" if by_time.holds_out_dates else "places"
                folds = [(final[train], final[validation]) for train, validation in by_time.folds]
            when = ", on " + _describe_dates(by_time.gaps, matcher.map_gaps, unit)

        distances = ground.to_ground_distance(distances)
        map_distances = ground.to_ground_distance(matched.map_distances)
        # A region may be far too large for a learner to set aside, so the groups are each block's part in a fold.
        fold_of_row = np.full(len(sites), -1)
        fold_of_row[final] = matched.fold_of_row
        return partition.to_plan(
            f"{len(folds)} kNNDM folds of {held_out}",
            folds,
            number_groups(blocks, fold_of_row),
            speaks_for=_describe_places(distances, map_distances) + when,
            wasserstein=wasserstein(distances, map_distances),
        )


def _with_fewer_folds_if_too_near(matched: PlaceFolds, match: Callable[[int], PlaceFolds]) -> PlaceFolds:
    """Try fewer folds, since a survey with fewer clusters than folds must split some, and so validates too near."""
    to_beat = MAX_MISMATCH_LEFT * matched.mismatch(matched.held_out_distances)
    for k in range(matched.k - 1, FEWEST_FOLDS - 1, -1):
        if matched.map_distances.mean() <= TOO_NEAR_RATIO * matched.held_out_distances.mean():
            break
        fewer = match(k)
        mismatch = fewer.mismatch(fewer.held_out_distances)
        if mismatch < to_beat:
            matched = fewer
            to_beat = mismatch
    return matched


def _times_as_numbers(samples: Samples, map_times: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, str] | None:
    """Return the rows' and the map's times as numbers, and their unit; or None unless both have times of one kind."""
    centres = samples.cell_centres
    if map_times is None or "time" not in centres:
        return None
    row_times = centres.time.to_numpy()
    if row_times.dtype.kind == "M" and map_times.dtype.kind == "M":
        day = np.timedelta64(1, "D")
        return (row_times - map_times[0]) / day, (map_times - map_times[0]) / day, " days"
    if row_times.dtype.kind in "iuf" and map_times.dtype.kind in "iuf":
        return row_times.astype(float), map_times.astype(float), ""
    return None


def _without_shared_sites(partition: Partition, by_time: TimeFolds, is_measured: np.ndarray) -> list[Fold]:
    """Return folds of dates in which no profile trains a model that scores it; or none, if that leaves too few rows."""
    final = partition.final
    n_needed = MIN_TRAINING_SHARE * is_measured[final].sum(axis=0)
    folds = []
    for train, validation in by_time.folds:
        allowed = partition.sites.drop_near(final[train], final[validation])
        if not len(allowed) or (is_measured[allowed].sum(axis=0) < n_needed).any():
            return []
        folds.append((allowed, final[validation]))
    return folds


def _distances_to_training(points: np.ndarray, folds: list[Fold]) -> np.ndarray:
    from scipy.spatial import KDTree

    distances = [np.empty(0)]
    for train, validation in folds:
        tree = KDTree(np.unique(points[train], axis=0), balanced_tree=False)
        distances.append(tree.query(points[validation])[0])
    return np.concatenate(distances)


def _resembles_map(distances: np.ndarray, matched: PlaceFolds) -> bool:
    """Return whether held-out rows at these `distances` match the map nearly as well as the folds of places do."""
    if not len(distances):
        return False
    extra_mismatch = matched.mismatch(distances) - matched.mismatch(matched.held_out_distances)
    return bool(extra_mismatch <= MAX_EXTRA_MISMATCH * np.sqrt(matched.map_distances).mean())


def _describe_places(distances: np.ndarray, map_distances: np.ndarray) -> str:
    held_out = _format_distance(np.median(distances))
    mapped = _format_distance(np.median(map_distances))
    contrast = f"places a median of {held_out} from profiles, while this map's cells are"
    if map_distances.mean() > MAX_RATIO * distances.mean():
        return f"{contrast} farther (median {mapped}), so its error may be larger"
    if distances.mean() > MAX_RATIO * map_distances.mean():
        return f"{contrast} nearer (median {mapped}), so its error may be smaller"
    return f"places as far from profiles as this map's cells (median {mapped})"


def _describe_dates(gaps: np.ndarray, map_gaps: np.ndarray, unit: str) -> str:
    # Means are given, since the median is zero wherever most steps were sampled.
    if not map_gaps.any():
        return "the sampled dates and no others"
    mapped = f"mean {map_gaps.mean():.3g}{unit}"
    contrast = f"dates a mean of {gaps.mean():.3g}{unit} from sampled ones, while its time steps are"
    if map_gaps.mean() > MAX_RATIO * gaps.mean():
        return f"{contrast} farther ({mapped}), so its error may be larger"
    if gaps.mean() > MAX_RATIO * map_gaps.mean():
        return f"{contrast} nearer ({mapped}), so its error may be smaller"
    return f"dates as far from sampled ones as its time steps ({mapped})"


def _format_distance(metres: float) -> str:
    rounded = float(f"{metres:.2g}")
    return f"{rounded / 1000:g} km" if rounded >= 1000 else f"{rounded:g} m"
