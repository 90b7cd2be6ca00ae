"""What a predictor is, and which of its values count as missing."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from xsoilcnn._core.compute import kernel

PredictorType = Literal["continuous", "percentage", "dummy", "categorical"]

TYPE_ATTRIBUTE = "predictor_type"
# What `open_predictors` did to a layer. It is kept in `encoding`, which layers derived from it do not inherit.
HISTORY = "xsoilcnn_history"
# No covariate is this large. Such values are the fill of some format, such as -3.4e38 or 9.97e36.
ABSURD = 1e30
MAX_CODE = 2**24  # float32 holds every whole number below it


def is_categorical(attrs: Mapping[Hashable, Any]) -> bool:
    """Whether a layer is marked as class codes, by xsoilcnn or by the CF conventions."""
    return attrs.get(TYPE_ATTRIBUTE) == "categorical" or "flag_values" in attrs


def flag_attributes(meanings: Sequence[str], first: int = 0) -> dict[str, Any]:
    """CF's attributes for a layer of codes that count from `first`.

    >>> flag_attributes(["clay", "land use"])
    {'flag_values': [0, 1], 'flag_meanings': 'clay land_use'}
    """
    words = ("_".join(meaning.split()) for meaning in meanings)
    return {"flag_values": list(range(first, first + len(meanings))), "flag_meanings": " ".join(words)}


@dataclass(frozen=True)
class Predictor:
    """One raw predictor and its quality control.

    Attributes
    ----------
    na_below
        Values at or below it are missing.
    nodata
        A value that is missing although the source did not declare it.
    limits
        The range that it is clipped to: a percentage's own, or in a model, that of `with_limits`.
    labels
        For classes that came as text, that text. `code_of` gives each its code.
    """

    name: str
    type: PredictorType = "continuous"
    na_below: float | None = None
    nodata: float | None = None
    limits: tuple[float, float] | None = None
    labels: tuple[str, ...] | None = None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Predictor":
        tuples: dict[str, Any] = {key: tuple(fields[key]) for key in ("limits", "labels") if fields[key]}
        return cls(**{**fields, **tuples})


def code_of(label: str) -> int:
    """The code of a class that came as text. It is the same in every table, and exact in float32."""
    return zlib.crc32(label.encode()) % MAX_CODE


def quality_rules(predictors: Sequence[Predictor]) -> np.ndarray:
    """Per predictor: floor, nodata, lower limit and upper limit, as the kernels take them."""
    rules = [
        (
            -ABSURD if predictor.na_below is None else max(predictor.na_below, -ABSURD),
            np.nan if predictor.nodata is None else predictor.nodata,
            *(predictor.limits or (-np.inf, np.inf)),
        )
        for predictor in predictors
    ]
    with np.errstate(over="ignore"):
        return np.array(rules, np.float32)


def find_missing(raw: np.ndarray, predictors: Sequence[Predictor]) -> np.ndarray:
    """Mark the missing values of `raw`, which is (n, predictor, ...)."""
    cells = int(np.prod(raw.shape[2:]))
    flat = np.ascontiguousarray(raw, np.float32).reshape(*raw.shape[:2], cells)
    return _find_missing(flat, quality_rules(predictors)).reshape(raw.shape)


def find_complete(raw: np.ndarray, predictors: Sequence[Predictor]) -> np.ndarray:
    """Mark the cells of `raw`, which is (n, predictor, ...), where no predictor is missing."""
    return np.logical_not(find_missing(raw, predictors).any(axis=1))


@kernel
def is_missing(value: float, floor: float, nodata: float) -> bool:
    return not ((value > floor) & (value < ABSURD) & (value != nodata))


@kernel
def _find_missing(raw: np.ndarray, rules: np.ndarray) -> np.ndarray:
    missing = np.empty(raw.shape, np.bool_)
    for n in range(raw.shape[0]):
        for p in range(raw.shape[1]):
            floor, nodata = rules[p, 0], rules[p, 1]
            for cell in range(raw.shape[2]):
                missing[n, p, cell] = is_missing(raw[n, p, cell], floor, nodata)
    return missing
