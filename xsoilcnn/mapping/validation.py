"""Scoring a finished map on an independent probability sample."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_names, join_names, require_known
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn.bands.band_kinds import mean_band_names, starts_with_band_name
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.stores import require_complete
from xsoilcnn.evaluation.design_based import SamplingDesign, Score
from xsoilcnn.evaluation.probabilistic import interval_score, pinball_loss
from xsoilcnn.mapping.matching import MatchOptions, find_time_dimension, match_points
from xsoilcnn.mapping.validation_design import DeclaredDesign, Weights
from xsoilcnn.samples.depths import number_places
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.screening import count_reasons
from xsoilcnn.samples.targets import TargetDeclaration

logger = logging.getLogger(__name__)

INTERVAL_NAME = re.compile(r"pi(?P<percent>\d+(?:p\d+)?)(?:_\w+?)?_(?P<side>lower|upper)(?:_\w+)?")
QUANTILE_NAME = re.compile(r"q(?P<percent>\d+(?:p\d+)?)(?:_\w+)?")
PROBABILITY_NAME = re.compile(r"(?P<side>above|below)_(?P<threshold>m?\d+(?:p\d+)?)(?:_\w+)?")
INDEX = ["target", "area", "band", "metric"]
# The columns of the matched rows that are no bands.
ROW_COLUMNS = ["sample", "target", "x", "y", "observed", "reason"]


@dataclass(frozen=True, eq=False, repr=False)
class Validation(Summarised):
    """A map's scores on an independent sample, from ``maps.dsm.validate``.

    Attributes
    ----------
    table : pandas.DataFrame
        The ``estimate``, its ``standard_error`` and the number of points ``n``, indexed by target, area, band and
        metric. The area is "all" or, if the map has ``aoa``, "inside_aoa" or "outside_aoa".
    predictions : pandas.DataFrame
        A row for each point and target that was used, with its place in the map's CRS, the ``observed`` value, the
        map's bands, and its ``weight`` as a share of the area.
    dropped : pandas.DataFrame
        A row for each point and target that could not be used, with the ``reason``.
    design : str
        The sampling design that the standard errors assume.
    """

    table: pd.DataFrame
    predictions: pd.DataFrame
    dropped: pd.DataFrame
    design: str

    @property
    def summary(self) -> pd.DataFrame:
        """The part of `table` that speaks for the whole map, indexed by target, band and metric."""
        return self.table[self.table.index.get_level_values("area") == "all"].droplevel("area")

    def _summary(self) -> Summary:
        facts = {
            "Design": self.design,
            "Used": f"{len(self.predictions):,} observations",
            "Not used": _count_dropped(self.dropped) or "none",
        }
        if "aoa" in self.predictions:
            n_outside = (self.predictions.aoa != 1).sum()
            facts["AOA"] = f"{n_outside:,} lie outside it; .table has the scores inside and outside"
        return Summary("xsoilcnn.Validation", facts, self.summary)


def validate_map(
    maps: xr.Dataset,
    points: Points,
    targets: TargetDeclaration,
    options: MatchOptions,
    bands: str | Iterable[str] | None,
    strata: str | None,
    weights: Weights,
    clusters: str | None,
) -> Validation:
    """Return the result of ``maps.dsm.validate``."""
    require_complete(maps.attrs, "The map")
    maps = with_regular_axes(maps)
    names = _choose_bands(maps, bands)
    maps = maps[[*names, "aoa"] if "aoa" in maps else names]
    matched = match_points(maps, points, targets, options)
    used = matched[matched.reason == ""].drop(columns="reason")
    is_used = np.isin(np.arange(len(points.table)), used.index)
    declared = DeclaredDesign.from_arguments(points.table, is_used, strata, weights, clusters)
    if clusters is None and find_time_dimension(maps) is not None:
        description = f"{declared.description}; the dates of one place count as one draw"
        declared = replace(declared, clusters=number_places(points, []), description=description)

    scores = {}
    predictions = []
    for target, rows in used.groupby("target", sort=False):
        design = declared.for_rows(rows.index.to_numpy(), str(target))
        predictions.append(rows.assign(weight=design.weights / design.weights.sum()))
        for area, is_inside in _areas(rows):
            for band, metric, score in _score_bands(rows, names, design.within(is_inside)):
                scores[target, area, band, metric] = (*score, is_inside.sum())
    index = pd.MultiIndex.from_tuples(scores, names=INDEX)
    table = pd.DataFrame(list(scores.values()), index, ["estimate", "standard_error", "n"])

    dropped = matched.loc[matched.reason != "", ["sample", "target", "x", "y", "reason"]].set_index("sample")
    if len(dropped):
        logger.warning(
            "Used %d of %d observations: %s. See .dropped.", len(used), len(matched), _count_dropped(dropped)
        )
    return Validation(table, pd.concat(predictions).set_index("sample"), dropped, declared.description)


def _count_dropped(dropped: pd.DataFrame) -> str:
    return count_reasons(dropped.reason.tolist(), [""] * len(dropped))


def _areas(rows: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each part of the map that has points, and a mask of them."""
    masks = {"all": np.ones(len(rows), bool)}
    if "aoa" in rows:
        masks["inside_aoa"] = rows.aoa.to_numpy() == 1
        masks["outside_aoa"] = ~masks["inside_aoa"]
    return ((area, mask) for area, mask in masks.items() if mask.any())


# The bands that are scored


def _choose_bands(maps: xr.Dataset, bands: str | Iterable[str] | None) -> list[str]:
    """Return the bands to score, with both bounds of each interval. By default, all that can be scored."""
    available = [str(name) for name in maps.data_vars]
    if bands is None:
        names = [name for name in available if _can_be_scored(name, available)]
        if not names:
            raise ValueError(
                f"The map has no prediction, interval or quantile among {join_names(available)}. Map it with the "
                "default bands or, if one of these predicts the target, name it with bands=."
            )
        return names
    names = list(as_names(bands))
    if not names:
        raise ValueError("bands is empty. Name at least one, such as 'ensemble_median'.")
    names += [_other_bound(name) for name in names if INTERVAL_NAME.fullmatch(name)]
    require_known(names, available, "band")
    for name in names:
        if name in [*ROW_COLUMNS, "weight"]:
            raise ValueError(f"The band {name!r} has the name of a column of the result. Rename it.")
        if starts_with_band_name(name) and not _can_be_scored(name, available):
            raise ValueError(f"{name!r} is no prediction, interval, quantile or probability, so it has no score.")
    return list(dict.fromkeys(names))


def _can_be_scored(name: str, available: Sequence[str]) -> bool:
    if INTERVAL_NAME.fullmatch(name):
        return _other_bound(name) in available
    is_prediction = name.startswith(tuple(mean_band_names()))
    return is_prediction or bool(QUANTILE_NAME.fullmatch(name) or PROBABILITY_NAME.fullmatch(name))


def _other_bound(name: str) -> str:
    """Return the name of the band at the other end of an interval."""
    return name.replace("_lower", "_upper", 1) if "_lower" in name else name.replace("_upper", "_lower", 1)


def _parse_number(text: str) -> float:
    return float(text.replace("p", ".").replace("m", "-"))


# Their scores


def _score_bands(rows: pd.DataFrame, names: Sequence[str], design: SamplingDesign) -> Iterator[tuple[str, str, Score]]:
    """Yield each band's name with each of its metrics and scores. An interval has one name for both bounds."""
    observed = rows.observed.to_numpy()
    for name in names:
        values = rows[name].to_numpy()
        interval = INTERVAL_NAME.fullmatch(name)
        quantile = QUANTILE_NAME.fullmatch(name)
        probability = PROBABILITY_NAME.fullmatch(name)
        if interval and interval["side"] == "upper":
            continue
        if interval:
            upper = rows[_other_bound(name)].to_numpy()
            scores = _score_interval(design, observed, values, upper, _parse_number(interval["percent"]) / 100)
        elif quantile:
            scores = _score_quantile(design, observed, values, _parse_number(quantile["percent"]) / 100)
        elif probability:
            is_above = observed > _parse_number(probability["threshold"])
            scores = _score_probability(design, is_above if probability["side"] == "above" else ~is_above, values)
        else:
            scores = _score_prediction(design, observed, values)
        band = name.replace("_lower", "", 1) if interval else name
        for metric, score in scores.items():
            yield band, metric, score


def _score_prediction(design: SamplingDesign, observed: np.ndarray, predicted: np.ndarray) -> dict[str, Score]:
    return {
        "bias": design.mean(predicted - observed),
        "mae": design.mean(np.abs(predicted - observed)),
        "rmse": design.rmse(observed, predicted),
        "nse": design.nse(observed, predicted),
        "ccc": design.ccc(observed, predicted),
    }


def _score_interval(
    design: SamplingDesign, observed: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float
) -> dict[str, Score]:
    is_covered = _is_at_most(lower, observed) & _is_at_most(observed, upper)
    return {
        "coverage": design.mean(is_covered),
        "mean_width": design.mean(upper - lower),
        "interval_score": design.mean(interval_score(observed, lower, upper, level)),
    }


def _score_quantile(
    design: SamplingDesign, observed: np.ndarray, quantile: np.ndarray, probability: float
) -> dict[str, Score]:
    return {
        "coverage": design.mean(_is_at_most(observed, quantile)),
        "pinball_loss": design.mean(pinball_loss(observed, quantile, probability)),
    }


def _score_probability(design: SamplingDesign, has_happened: np.ndarray, probability: np.ndarray) -> dict[str, Score]:
    errors = probability - has_happened
    return {"bias": design.mean(errors), "brier_score": design.mean(errors**2)}


def _is_at_most(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare at a map's precision, so that a value on a bound such as a detection limit counts as covered."""
    return first.astype(np.float32) <= second.astype(np.float32)
