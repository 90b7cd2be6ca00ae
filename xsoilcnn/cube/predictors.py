"""What a predictor is, and which of its values count as missing."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from xsoilcnn._core.compute import kernel

PredictorType = Literal["continuous", "percentage", "dummy", "categorical"]

# The attribute that holds a layer's `PredictorType`.
TYPE_ATTRIBUTE = "predictor_type"
# Under this key, a layer's `encoding` records what `open_predictors` did to it. Derived layers inherit no `encoding`.
HISTORY_KEY = "xsoilcnn_history"
# No covariate is this large in magnitude. Such values are the fill of some format, such as -3.4e38 or 9.97e36.
FILL_THRESHOLD = 1e30
# Class codes lie below this, where float32 holds every whole number.
MAX_CODE = 2**24


@dataclass(frozen=True)
class Predictor:
    """One raw predictor and its quality control.

    Attributes
    ----------
    name
        The name of its layer or column.
    type
        What kind of values it holds, which decides how it is encoded.
    na_below
        Values at or below this are missing.
    nodata
        A value that is missing although the source did not declare it.
    limits
        The range that values are clipped to. A percentage has its declared range, and in a model a continuous
        predictor has the range that `encoding.with_limits` gave it.
    labels
        The classes, if they came as text. `label_code` gives the code of each.
    """

    name: str
    type: PredictorType = "continuous"
    na_below: float | None = None
    nodata: float | None = None
    limits: tuple[float, float] | None = None
    labels: tuple[str, ...] | None = None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Predictor":
        """Rebuild a predictor from its fields, whose tuples JSON turned into lists."""
        fields = dict(fields)
        for key in ("limits", "labels"):
            if fields[key]:
                fields[key] = tuple(fields[key])
        return cls(**fields)


def is_categorical(attrs: Mapping[Hashable, Any]) -> bool:
    """Return whether a layer is marked as class codes, by xsoilcnn or by the CF conventions."""
    return attrs.get(TYPE_ATTRIBUTE) == "categorical" or "flag_values" in attrs


def flag_attributes(meanings: Sequence[str], first: int = 0) -> dict[str, Any]:
    """Return CF's attributes for a layer of class codes that count from `first`.

    Examples
    --------
    >>> flag_attributes(["clay", "land use"])
    {'flag_values': [0, 1], 'flag_meanings': 'clay land_use'}
    """
    words = ["_".join(meaning.split()) for meaning in meanings]
    return {"flag_values": list(range(first, first + len(meanings))), "flag_meanings": " ".join(words)}


def label_code(label: str) -> int:
    """Return the code of a class that came as text. It is the same in every table, and exact in float32."""
    return zlib.crc32(label.encode()) % MAX_CODE


def quality_rules(predictors: Sequence[Predictor]) -> np.ndarray:
    """Return the predictors' quality control as the kernels take it.

    Returns
    -------
    ndarray of shape (n_predictors, 4)
        In float32: the floor at or below which values are missing, the nodata value or NaN, and the two limits.
    """
    rules = []
    for predictor in predictors:
        floor = -FILL_THRESHOLD if predictor.na_below is None else max(predictor.na_below, -FILL_THRESHOLD)
        nodata = np.nan if predictor.nodata is None else predictor.nodata
        lower, upper = predictor.limits or (-np.inf, np.inf)
        rules.append((floor, nodata, lower, upper))
    with np.errstate(over="ignore"):
        return np.array(rules, np.float32)


def find_missing(raw: np.ndarray, predictors: Sequence[Predictor]) -> np.ndarray:
    """Mark the missing values of `raw`, which is (n_samples, n_predictors, ...)."""
    n_samples, n_predictors = raw.shape[:2]
    n_cells = int(np.prod(raw.shape[2:]))
    flat = np.ascontiguousarray(raw, np.float32).reshape(n_samples, n_predictors, n_cells)
    return _find_missing(flat, quality_rules(predictors)).reshape(raw.shape)


def find_complete(raw: np.ndarray, predictors: Sequence[Predictor]) -> np.ndarray:
    """Mark the cells of `raw`, which is (n_samples, n_predictors, ...), where no predictor is missing."""
    return np.logical_not(find_missing(raw, predictors).any(axis=1))


@kernel
def is_missing(value: float, floor: float, nodata: float) -> bool:
    """Return whether a value is missing. NaN is, since it fails the first comparison."""
    return not ((value > floor) & (value < FILL_THRESHOLD) & (value != nodata))


@kernel
def _find_missing(raw: np.ndarray, rules: np.ndarray) -> np.ndarray:
    """Apply `is_missing` to (n_samples, n_predictors, n_cells) values."""
    missing = np.empty(raw.shape, np.bool_)
    for sample in range(raw.shape[0]):
        for predictor in range(raw.shape[1]):
            floor = rules[predictor, 0]
            nodata = rules[predictor, 1]
            for cell in range(raw.shape[2]):
                missing[sample, predictor, cell] = is_missing(raw[sample, predictor, cell], floor, nodata)
    return missing
