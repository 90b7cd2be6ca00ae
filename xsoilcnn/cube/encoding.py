"""The one way from raw predictors to a model's channels, for patches, tiles and tables alike.

Continuous predictors are first clipped to limits, so that a stray cell cannot spoil their scaling. A value is *stray*
if a wide gap sets it apart from nearly all the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.workers import Caching
from xsoilcnn.cube.predictors import Predictor, is_missing, label_code, quality_rules

# Stands in for a value that equals its channel's mean, since exactly 0 means "missing".
ALMOST_ZERO = 1e-12
# What these types of predictor are divided by. Continuous ones are divided by their standard deviation.
FIXED_SCALES = {"percentage": 100.0, "dummy": 1.0}

# At either end, up to this share of the values may be stray.
MAX_STRAY_SHARE = 0.02
# However few distinct values there are, so many at either end may be stray.
MIN_STRAY_CANDIDATES = 2
# Values that a larger share of the rows have are part of the layer.
MAX_STRAY_ROW_SHARE = 0.1
# Stray values lie beyond a gap of at least this many times the range of the others.
MIN_GAP_RATIO = 10
# At an end where no value is stray, the limit lies this many ranges beyond the training values.
LIMIT_MARGIN_RATIO = 3
# Among fewer rows a wide gap may be chance, so they get no limits.
MIN_ROWS_FOR_LIMITS = 15


@dataclass(frozen=True)
class Channel:
    """One input of a model: (value − `mean`) / `scale`.

    Attributes
    ----------
    predictor
        The position of the predictor that gives the value.
    code
        None if the value is the predictor's own. Otherwise the value is 1 for this class, and 0 for any other.
    """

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

    Attributes
    ----------
    classes
        For each predictor, the class codes that training met. They are empty unless it is categorical.
    """

    predictors: tuple[Predictor, ...]
    channels: tuple[Channel, ...]
    classes: tuple[tuple[float, ...], ...]

    @classmethod
    def fit(cls, predictors: Sequence[Predictor], centres: np.ndarray, only: Sequence[int] | None = None) -> "Encoding":
        """Fit the channels on training values.

        Parameters
        ----------
        centres : ndarray of shape (n_samples, n_predictors)
            The raw values of the patches' centre cells. None may be missing.
        only : sequence of int, optional
            The positions of the predictors that get channels. By default, all do.
        """
        channels: list[Channel] = []
        classes: list[tuple[float, ...]] = [()] * len(predictors)
        indices = range(len(predictors)) if only is None else sorted(only)
        for index in indices:
            predictor = predictors[index]
            values = centres[:, index].astype(np.float64)
            if predictor.type == "categorical":
                classes[index] = tuple(np.unique(values).tolist())
            channels += _fit_channels(index, predictor, values, classes[index])
        return cls(tuple(predictors), tuple(channels), tuple(classes))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Encoding":
        """Rebuild an encoding from the result of `to_dict`."""
        return cls(
            predictors=tuple(Predictor.from_dict(predictor) for predictor in fields["predictors"]),
            channels=tuple(Channel(**channel) for channel in fields["channels"]),
            classes=tuple(tuple(codes) for codes in fields["classes"]),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in a form that JSON can hold."""
        return asdict(self)

    def encode(self, raw: np.ndarray, rows: np.ndarray | None = None, margin: int = 0) -> np.ndarray:
        """Convert raw patches or tiles to channels. Neither `rows` nor `margin` copies `raw`.

        Parameters
        ----------
        raw : ndarray of shape (n_samples, n_predictors, height, width)
            The values, as they were read.
        rows : ndarray of int, optional
            The samples to encode. By default, all.
        margin : int
            How many cells to crop from each side.

        Returns
        -------
        ndarray of shape (n_rows, height − 2 margin, width − 2 margin, n_channels)
            In float32.
        """
        if rows is None:
            rows = np.arange(len(raw))
        return _encode(np.ascontiguousarray(raw), rows, margin, *self._kernel_arguments)

    def encode_table(self, centres: np.ndarray) -> np.ndarray:
        """Convert raw (n_samples, n_predictors) values to float32 (n_samples, n_channels)."""
        return self.encode(centres[:, :, None, None])[:, 0, 0]

    def find_unseen(self, centres: np.ndarray) -> np.ndarray:
        """Mark the raw (n_samples, n_predictors) values that are classes which training never met."""
        unseen = np.zeros(centres.shape, bool)
        for index, codes in enumerate(self.classes):
            if codes:
                unseen[:, index] = ~np.isin(centres[:, index], codes)
        return unseen

    def unclipped(self) -> "Encoding":
        """Return the same scaling without the limits of continuous predictors, to measure how far out a value lies."""
        predictors = [
            replace(predictor, limits=None) if predictor.type == "continuous" else predictor
            for predictor in self.predictors
        ]
        return replace(self, predictors=tuple(predictors))

    @property
    def constant_predictors(self) -> list[Predictor]:
        """The predictors that have no channel."""
        used = {channel.predictor for channel in self.channels}
        return [predictor for index, predictor in enumerate(self.predictors) if index not in used]

    @property
    def informative_indices(self) -> list[int]:
        """The positions of the predictors worth keeping. A single class stays, so that others are outside the AOA."""
        constant = self.constant_predictors
        return [
            index
            for index, predictor in enumerate(self.predictors)
            if predictor not in constant or predictor.type == "categorical"
        ]

    @property
    def channel_names(self) -> list[str]:
        """The name of each channel: that of its predictor, or "predictor=class"."""
        return [_channel_name(channel, self.predictors[channel.predictor]) for channel in self.channels]

    def predictor_names_of(self, channel_mask: np.ndarray) -> list[str]:
        """Return the names of the predictors that the marked channels come from, each once."""
        channels = [self.channels[index] for index in np.flatnonzero(channel_mask)]
        names = [self.predictors[channel.predictor].name for channel in channels]
        return list(dict.fromkeys(names))

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The last three arguments of `_encode`."""
        channel_predictors = np.array([channel.predictor for channel in self.channels], np.int64)
        channel_terms = np.empty((len(self.channels), 3))
        for index, channel in enumerate(self.channels):
            code = np.nan if channel.code is None else channel.code
            channel_terms[index] = (code, channel.mean, 1 / channel.scale)
        return channel_predictors, quality_rules(self.predictors), channel_terms


def _fit_channels(index: int, predictor: Predictor, values: np.ndarray, codes: Sequence[float]) -> list[Channel]:
    """Return the channels of the predictor at `index`: none if it is constant, one for each class, or else one."""
    if predictor.limits:
        values = values.clip(*predictor.limits)
    if values.min() == values.max():
        return []
    if codes:
        return [Channel(index, code, mean=float(np.mean(values == code)), scale=1.0) for code in codes]
    scale = FIXED_SCALES.get(predictor.type, float(values.std(ddof=1)))
    return [Channel(index, None, mean=float(values.mean()), scale=scale)]


def _channel_name(channel: Channel, predictor: Predictor) -> str:
    if channel.code is None:
        return predictor.name
    labels = {float(label_code(label)): label for label in predictor.labels or ()}
    return f"{predictor.name}={labels.get(channel.code, int(channel.code))}"


@kernel
def _encode(
    raw: np.ndarray,
    rows: np.ndarray,
    margin: int,
    channel_predictors: np.ndarray,
    rules: np.ndarray,
    channel_terms: np.ndarray,
) -> np.ndarray:
    """Do the work of `Encoding.encode`.

    `rules` are the predictors' `quality_rules`. For each channel, `channel_predictors` has the position of its
    predictor, and `channel_terms` its class code or NaN, its mean, and the inverse of its scale.
    """
    height = raw.shape[2] - 2 * margin
    width = raw.shape[3] - 2 * margin
    n_channels = len(channel_predictors)
    encoded = np.empty((len(rows), height, width, n_channels), np.float32)
    for row in range(len(rows)):
        for y in range(height):
            for channel in range(n_channels):
                predictor = channel_predictors[channel]
                floor = rules[predictor, 0]
                nodata = rules[predictor, 1]
                lower = rules[predictor, 2]
                upper = rules[predictor, 3]
                code = channel_terms[channel, 0]
                mean = channel_terms[channel, 1]
                inverse_scale = channel_terms[channel, 2]
                for x in range(width):
                    value = raw[rows[row], predictor, y + margin, x + margin]
                    if is_missing(value, floor, nodata):
                        encoded[row, y, x, channel] = 0
                    elif np.isnan(code):
                        scaled = (min(max(value, lower), upper) - mean) * inverse_scale
                        encoded[row, y, x, channel] = scaled if scaled else ALMOST_ZERO
                    else:
                        encoded[row, y, x, channel] = (value == code) - mean
    return encoded


def with_limits(predictors: Sequence[Predictor], centres: np.ndarray) -> tuple[Predictor, ...]:
    """Return the predictors, each continuous one with the range that models clip it to.

    `centres` are the raw (n_samples, n_predictors) training values.
    """
    return tuple(
        replace(predictor, limits=_fit_limits(values)) if predictor.type == "continuous" else predictor
        for predictor, values in zip(predictors, centres.T, strict=True)
    )


def stray_values(values: np.ndarray) -> np.ndarray:
    """Return those of the finite `values` that a wide gap sets apart from the others."""
    lower, upper = _fit_limits(values) or (-np.inf, np.inf)
    return values[(values < lower) | (values > upper)]


def _fit_limits(values: np.ndarray) -> tuple[float, float] | None:
    """Return the range to clip a predictor to, or None if its values are too few or too alike to tell.

    At an end with stray values, the limit is the last value before them. At an end without, it leaves a wide margin.

    Examples
    --------
    >>> _fit_limits(np.r_[100:151, 1e6])
    (-50.0, 150.0)
    """
    ascending = np.sort(values).astype(np.float64)
    if len(ascending) < MIN_ROWS_FOR_LIMITS:
        return None
    # Negated and reversed, the values have their low end last, so the same functions judge both ends.
    mirrored = -ascending[::-1]
    n_low_candidates = _count_stray_candidates(ascending)
    n_high_candidates = _count_stray_candidates(mirrored)
    highest = _last_before_gap(ascending[n_low_candidates:], n_high_candidates)
    lowest = -_last_before_gap(mirrored[n_high_candidates:], n_low_candidates)
    if lowest == highest:
        return None
    margin = LIMIT_MARGIN_RATIO * (highest - lowest)
    lower = lowest if lowest > ascending[0] else lowest - margin
    upper = highest if highest < ascending[-1] else highest + margin
    return lower, upper


def _count_stray_candidates(ascending: np.ndarray) -> int:
    """Return how many of the first rows may be stray. Rows that share a cell share its value, and count as one."""
    distinct, counts = np.unique(ascending, return_counts=True)
    n_distinct = max(MIN_STRAY_CANDIDATES, int(MAX_STRAY_SHARE * len(distinct)))
    n_rows = max(counts[:n_distinct].sum(), int(MAX_STRAY_SHARE * len(ascending)))
    max_rows = int(MAX_STRAY_ROW_SHARE * len(ascending))
    return max(1, min(n_rows, max_rows))


def _last_before_gap(ascending: np.ndarray, n_candidates: int) -> float:
    """Return the highest value that is not stray. Only the last `n_candidates` can be."""
    first_quartile, third_quartile = np.quantile(np.unique(ascending[:-n_candidates]), [0.25, 0.75])
    if first_quartile == third_quartile:
        return float(ascending[-1])
    tail = ascending[-n_candidates - 1 :]
    range_below_gap = tail[:-1] - ascending[0]
    # A skewed layer, such as upslope area, has wide gaps in its tail by nature. So it takes a wider gap.
    min_ratios = np.maximum(MIN_GAP_RATIO, range_below_gap / (third_quartile - first_quartile))
    is_wide_gap = np.diff(tail) > min_ratios * range_below_gap
    if not is_wide_gap.any():
        return float(ascending[-1])
    return float(tail[is_wide_gap.argmax()])
