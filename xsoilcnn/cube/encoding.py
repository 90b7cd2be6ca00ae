"""The one way from raw predictors to a model's channels, for patches, tiles and tables alike."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.workers import Caching
from xsoilcnn.cube.predictors import Predictor, code_of, is_missing, quality_rules

# At either end, up to this share of the distinct values may be stray, and two always may.
MAX_STRAY_SHARE, MIN_SUSPECTS = 0.02, 2
# Values that more of the rows have are part of the layer.
MAX_STRAY_ROWS = 0.1
# Stray values lie beyond a gap of at least this many times the range of the others.
MIN_GAP = 10
# Where no value is stray, the limit lies this many ranges beyond the training values.
REACH = 3
# Among fewer rows, a wide gap may be chance.
MIN_ROWS = 15


def with_limits(predictors: Sequence[Predictor], centres: np.ndarray) -> tuple[Predictor, ...]:
    """Give each continuous predictor the range that models clip it to, from raw (row, predictor) training values."""
    return tuple(
        replace(predictor, limits=_limits(values)) if predictor.type == "continuous" else predictor
        for predictor, values in zip(predictors, centres.T, strict=True)
    )


def without_limits(predictors: Sequence[Predictor]) -> tuple[Predictor, ...]:
    return tuple(replace(p, limits=None) if p.type == "continuous" else p for p in predictors)


def stray_values(values: np.ndarray) -> np.ndarray:
    """Those of the finite `values` that a wide gap sets apart from the others."""
    lowest, highest = _limits(values) or (-np.inf, np.inf)
    return values[(values < lowest) | (values > highest)]


def _limits(values: np.ndarray) -> tuple[float, float] | None:
    """
    >>> _limits(np.r_[100:151, 1e6])
    (-50.0, 150.0)
    """
    ordered = np.sort(values).astype(np.float64)
    if len(ordered) < MIN_ROWS:
        return None
    below = _count_suspects(ordered)
    above = _count_suspects(-ordered[::-1])
    highest = _last_before_gap(ordered[below:], above)
    lowest = -_last_before_gap(-ordered[::-1][above:], below)
    if lowest == highest:
        return None
    margin = REACH * (highest - lowest)
    return (
        lowest if lowest > ordered[0] else lowest - margin,
        highest if highest < ordered[-1] else highest + margin,
    )


def _count_suspects(ordered: np.ndarray) -> int:
    """How many of the first rows may be stray. Rows that share a cell share its value, and count as one."""
    distinct, counts = np.unique(ordered, return_counts=True)
    by_value = counts[: max(MIN_SUSPECTS, int(MAX_STRAY_SHARE * len(distinct)))].sum()
    by_row = int(MAX_STRAY_SHARE * len(ordered))
    return max(1, min(max(by_value, by_row), int(MAX_STRAY_ROWS * len(ordered))))


def _last_before_gap(ordered: np.ndarray, count: int) -> float:
    """The highest of the rising values that is not stray. Only the last `count` can be."""
    ends = ordered[-count - 1 :]
    spans = ends[:-1] - ordered[0]
    first, third = np.quantile(np.unique(ordered[:-count]), [0.25, 0.75])
    if first == third:
        return float(ordered[-1])
    # A skewed layer, such as upslope area, has wide gaps in its tail by nature.
    ratios = np.maximum(MIN_GAP, spans / (third - first))
    is_gap = np.diff(ends) > ratios * spans
    return float(ends[is_gap.argmax()] if is_gap.any() else ordered[-1])


ALMOST_ZERO = 1e-12


@dataclass(frozen=True)
class Channel:
    """(value − `mean`) / `scale`, where the value is a predictor or, with `code`, its being that class."""

    predictor: int
    code: float | None
    mean: float
    scale: float


@dataclass(frozen=True)
class Encoding(Caching):
    """Quality control, one-hot coding, scaling and channel order, fitted on training rows.

    Every channel is centred on its training mean, so a missing value is filled with 0, and nothing else is exactly 0.
    Continuous channels are divided by their standard deviation and percentages by 100. A predictor that is constant
    over the training rows has no channel.
    """

    predictors: tuple[Predictor, ...]
    channels: tuple[Channel, ...]
    classes: tuple[tuple[float, ...], ...]

    @classmethod
    def fit(cls, predictors: Sequence[Predictor], centres: np.ndarray, only: Sequence[int] | None = None) -> "Encoding":
        """Fit on raw (row, predictor) values, none of them missing. `only` limits which predictors get channels."""
        channels: list[Channel] = []
        classes: list[tuple[float, ...]] = [()] * len(predictors)
        for index in range(len(predictors)) if only is None else sorted(only):
            predictor = predictors[index]
            values = centres[:, index].astype(np.float64)
            codes = np.unique(values).tolist() if predictor.type == "categorical" else []
            classes[index] = tuple(codes)
            if predictor.limits:
                values = values.clip(*predictor.limits)
            if values.min() == values.max():
                continue
            if codes:
                channels += [Channel(index, code, float(np.mean(values == code)), 1.0) for code in codes]
            else:
                scale = {"percentage": 100.0, "dummy": 1.0}.get(predictor.type, float(values.std(ddof=1)))
                channels.append(Channel(index, None, float(values.mean()), scale))
        return cls(tuple(predictors), tuple(channels), tuple(classes))

    def unclipped(self) -> "Encoding":
        """The same scaling without the limits of continuous predictors, to measure how far a value lies."""
        return replace(self, predictors=without_limits(self.predictors))

    @property
    def constant(self) -> list[Predictor]:
        used = {channel.predictor for channel in self.channels}
        return [predictor for index, predictor in enumerate(self.predictors) if index not in used]

    @property
    def informative(self) -> list[int]:
        """The positions of the predictors worth keeping. A single class stays, so that others are outside the AOA."""
        constant = self.constant
        return [i for i, own in enumerate(self.predictors) if own not in constant or own.type == "categorical"]

    def predictors_behind(self, marked: np.ndarray) -> list[str]:
        """The names of the predictors whose channels are `marked`, each once."""
        return list(dict.fromkeys(self.predictors[self.channels[c].predictor].name for c in np.flatnonzero(marked)))

    @property
    def channel_names(self) -> list[str]:
        def name(channel: Channel) -> str:
            predictor = self.predictors[channel.predictor]
            labels = {float(code_of(label)): label for label in predictor.labels or ()}
            if channel.code is None:
                return predictor.name
            return f"{predictor.name}={labels.get(channel.code, int(channel.code))}"

        return list(map(name, self.channels))

    def encode(self, raw: np.ndarray, rows: np.ndarray | None = None, margin: int = 0) -> np.ndarray:
        """Turn raw (n, predictor, y, x) into float32 (n, y, x, channel).

        `rows` selects along n and `margin` crops each side, both without copying `raw`.
        """
        rows = np.arange(len(raw)) if rows is None else rows
        return _encode(np.ascontiguousarray(raw), rows, margin, *self._tables)

    def encode_table(self, centres: np.ndarray) -> np.ndarray:
        """Turn raw (n, predictor) into float32 (n, channel)."""
        return self.encode(centres[:, :, None, None])[:, 0, 0]

    def find_unseen(self, centres: np.ndarray) -> np.ndarray:
        """Mark the raw (n, predictor) values that are classes which training never met."""
        unseen = np.zeros(centres.shape, bool)
        for index, codes in enumerate(self.classes):
            if codes:
                unseen[:, index] = ~np.isin(centres[:, index], codes)
        return unseen

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Encoding":
        return cls(
            tuple(map(Predictor.from_dict, fields["predictors"])),
            tuple(Channel(**channel) for channel in fields["channels"]),
            tuple(map(tuple, fields["classes"])),
        )

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sources = np.array([channel.predictor for channel in self.channels], np.int64)
        terms = [(np.nan if c.code is None else c.code, c.mean, 1 / c.scale) for c in self.channels]
        return sources, quality_rules(self.predictors), np.array(terms).reshape(-1, 3)


@kernel
def _encode(
    raw: np.ndarray, rows: np.ndarray, margin: int, sources: np.ndarray, rules: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    height, width = raw.shape[2] - 2 * margin, raw.shape[3] - 2 * margin
    encoded = np.empty((len(rows), height, width, len(sources)), np.float32)
    for n in range(len(rows)):
        for y in range(height):
            for c in range(len(sources)):
                p = sources[c]
                floor, nodata, lower, upper = rules[p, 0], rules[p, 1], rules[p, 2], rules[p, 3]
                code, mean, factor = terms[c, 0], terms[c, 1], terms[c, 2]
                for x in range(width):
                    value = raw[rows[n], p, y + margin, x + margin]
                    if is_missing(value, floor, nodata):
                        encoded[n, y, x, c] = 0
                    elif np.isnan(code):
                        scaled = (min(max(value, lower), upper) - mean) * factor
                        encoded[n, y, x, c] = scaled if scaled else ALMOST_ZERO
                    else:
                        encoded[n, y, x, c] = (value == code) - mean
    return encoded
