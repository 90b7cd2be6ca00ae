"""From stored numbers to values: nodata, valid ranges, scale and offset, as the CF conventions define them."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from xsoilcnn.cube.nodata import (
    BYTE_CODES,
    TYPE_LIMITS,
    UNDECLARED_ATTRIBUTE,
    USUAL_CODES,
    NodataSearch,
    holds,
    unreached,
)
from xsoilcnn.cube.predictors import ABSURD, Predictor, is_categorical

Attributes = Mapping[Hashable, Any]

NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")
RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
PACKING_ATTRIBUTES = (
    *NODATA_ATTRIBUTES,
    *RANGE_ATTRIBUTES,
    "scale_factor",
    "add_offset",
    "scales",
    "offsets",
    "_Unsigned",
)
# They describe the stored numbers and their grid, and would mislead whatever reads the unpacked or resampled ones.
STALE_ATTRIBUTES = {
    *PACKING_ATTRIBUTES,
    "_CRS",
    "ancillary_variables",
    "cell_measures",
    "coordinates",
    "grid_mapping",
    "spec",
    "transform",
}
MAX_FLAGS = 32
MEASUREMENT_UNITS = {"%", "percent", "K", "m", "cm", "mm"}
# A minus right after a digit joins the ends of a range.
NUMBER = r"(?:(?<!\d)-)?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
UNSCALED = (1.0, 0.0)
UNBOUNDED = (-np.inf, np.inf)


@dataclass(frozen=True)
class Packing:
    """What remains to be applied to a layer.

    xarray and rioxarray move nodata, scale and offset to `encoding` as they apply them, so taking those from `attrs`
    alone never scales a layer twice. They leave the valid range behind, in stored numbers.

    Attributes
    ----------
    valid
        The lowest and highest stored number that is a value.
    valid_is_sure
        False if the layer was changed after it was read, so that its valid range may be out of date.
    applied
        The scale and offset that were applied to the stored whole numbers already.
    gaps
        Stored numbers that flag a gap, such as cloud or sea.
    search
        How to look for undeclared nodata among the stored numbers, if at all.
    """

    name: str
    nodata: tuple[float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    unsigned: bool = False
    valid: tuple[float, float] = UNBOUNDED
    valid_is_sure: bool = True
    applied: tuple[float, float] = UNSCALED
    gaps: tuple[float, ...] = ()
    search: NodataSearch | None = None

    @classmethod
    def from_attrs(cls, name: str, attrs: Attributes, encoding: Attributes, dtype: np.dtype) -> "Packing":
        scaling = scaling_of(attrs)
        stored_type = np.dtype(encoding.get("rasterio_dtype", encoding.get("dtype", dtype)))
        unsigned = stored_type.kind == "i" and str({**encoding, **attrs}.get("_Unsigned")).lower() == "true"
        if unsigned:
            stored_type = np.dtype(f"u{stored_type.itemsize}")
        applied = scaling_of(encoding) if scaling == UNSCALED and stored_type.kind in "iu" else UNSCALED
        any_scaling = applied if scaling == UNSCALED else scaling
        declared = [numbers_in(attrs[key]) for key in NODATA_ATTRIBUTES if attrs.get(key) is not None]
        nodata = [float(value) for values in declared for value in values if not np.isnan(float(value))]
        gaps = _flags(attrs).tolist() if marks_gaps(attrs, encoding) else []
        if unsigned:
            nodata = [value % 2 ** (8 * stored_type.itemsize) for value in nodata]
            gaps = [value % 2 ** (8 * stored_type.itemsize) for value in gaps]

        search = NodataSearch(f"Layer {name!r}", f"xs.open_predictors(..., nodata={{{name!r}: {{}}}})")
        if not nodata and all(encoding.get(key) is None for key in NODATA_ATTRIBUTES):
            search = replace(search, doubtful=BYTE_CODES.get(stored_type.name, ()))
        elif any_scaling != UNSCALED:
            # Packing spreads the values over their whole type.
            codes = tuple(code for code in USUAL_CODES if code not in TYPE_LIMITS)
            search = replace(search, masked=codes, refused=codes, doubtful=None)
        if is_categorical(attrs) and not gaps:
            search = search.for_classes()
        return cls(
            name,
            tuple(nodata),
            *scaling,
            unsigned=unsigned,
            valid=_stored_range(attrs, stored_type, any_scaling, unsigned),
            valid_is_sure=dtype.kind != "f" or is_as_read(encoding),
            applied=applied,
            gaps=tuple(gaps),
            search=None if attrs.get(UNDECLARED_ATTRIBUTE) == "none" or dtype.kind == "b" else search,
        )

    @property
    def stored_scaling(self) -> tuple[float, float]:
        """The scale and offset from stored numbers to values, whether or not they were applied."""
        return (self.scale, self.offset) if self.applied == UNSCALED else self.applied

    def for_predictor(self, predictor: Predictor, training: np.ndarray | None) -> "Packing":
        """Follow a predictor's rules, and judge codes by any `training` values, so that every tile is judged alike."""
        if (search := self.search) is None:
            return self
        scale, offset = self.stored_scaling
        if predictor.type == "categorical":
            search = search.for_classes()
        if predictor.nodata is not None:
            search = replace(search, settled=((predictor.nodata - offset) / scale,))
        if predictor.na_below is not None:
            # Whatever lies below is masked anyway, and it is there that codes are to be expected.
            search = search.without_refusals()
        if training is not None:
            stored = (training.astype(np.float64) - offset) / scale
            lone = [code for code in unreached(stored, search.masked) if not np.isclose(stored, code, 1e-4, 0).any()]
            search = replace(search, masked=(), always_masked=tuple(lone))
        return replace(self, search=search)

    def unpack(self, block: np.ndarray) -> np.ndarray:
        """Return float32 values, with NaN for nodata."""
        if self.unsigned and block.dtype.kind == "i":
            block = block.view(f"u{block.itemsize}")
        values = block
        with np.errstate(over="ignore"):
            if (self.scale, self.offset) != UNSCALED:
                values = values * np.float64(self.scale) + self.offset
            values = values.astype(np.float32, copy=False)
        missing = self._find_missing(block)
        return values if missing is None else np.where(missing, np.float32("nan"), values)

    def _find_missing(self, block: np.ndarray) -> np.ndarray | None:
        stored = block
        if self.applied != UNSCALED:
            scale, offset = self.applied
            stored = np.rint((block.astype(np.float64) - offset) / scale)
        masks = [*(holds(block, tag) for tag in self.nodata), *(holds(stored, flag) for flag in self.gaps)]
        missing = _union(masks)
        if self.valid != UNBOUNDED:
            missing = _union([missing, self._find_invalid(_without(stored, missing))])
        if self.search is not None:
            missing = _union([missing, self.search.find(_without(stored, missing))])
        return missing

    def _find_invalid(self, stored: np.ndarray) -> np.ndarray | None:
        lowest, highest = self.valid
        invalid = (stored < lowest) | (stored > highest)
        valid_count = np.count_nonzero((stored >= lowest) & (stored <= highest))
        if not invalid.any():
            return None
        # Flags take a few values. A range that rules out most of a varied layer is that of its source.
        rules_out_most = invalid.sum() > valid_count and len(np.unique(stored[invalid])) > MAX_FLAGS
        if self.valid_is_sure and not rules_out_most:
            return invalid
        # With every value of a derived layer outside, the range is plainly that of other units.
        if not self.valid_is_sure and not valid_count:
            return None
        raise ValueError(
            f"Layer {self.name!r} holds values outside its valid range, {lowest:g} to {highest:g}, which may be out of "
            "date: a layer inherits it from the one that it was derived from. If the values are real, keep them with "
            f"xs.open_predictors(..., nodata={{{self.name!r}: False}}). If not, mask them with .where(...)."
        )


def _union(masks: Iterable[np.ndarray | None]) -> np.ndarray | None:
    marking = [mask for mask in masks if mask is not None and mask.any()]
    return reduce(np.logical_or, marking) if marking else None


def _without(values: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    return values if missing is None else np.where(missing, np.nan, values)


def scaling_of(attrs: Attributes) -> tuple[float, float]:
    return float(attrs.get("scale_factor", 1.0)), float(attrs.get("add_offset", 0.0))


def is_as_read(encoding: Attributes) -> bool:
    """Arithmetic keeps a layer's attributes, but not its encoding."""
    return "dtype" in encoding or "rasterio_dtype" in encoding


def marks_gaps(attrs: Attributes, encoding: Attributes) -> bool:
    """Whether `flag_values` name the gaps of a measurement, such as cloud and sea, and not classes."""
    if not (flags := _flags(attrs)).size:
        return False
    lowest, highest = _declared_range(attrs)
    is_scaled = scaling_of(attrs) != UNSCALED or scaling_of(encoding) != UNSCALED
    is_measurement = is_scaled or str(attrs.get("units")) in MEASUREMENT_UNITS
    return is_measurement or bool(((flags < lowest) | (flags > highest)).all())


def without_absurd(values: np.ndarray) -> np.ndarray:
    """Mask the fills of other formats, such as -3.4e38, which resampling would blend with their neighbours."""
    absurd = np.abs(values) >= ABSURD
    return np.where(absurd, np.float32("nan"), values) if absurd.any() else values


def _flags(attrs: Attributes) -> np.ndarray:
    return numbers_in(attrs.get("flag_values", ())).astype(np.float64)


def numbers_in(attribute: Any) -> np.ndarray:
    """An attribute's numbers. Files of some producers, and all GeoTIFFs, hold them as text."""
    if isinstance(attribute, str):
        return np.array(
            [int(word) if re.fullmatch(r"-?\d{1,18}", word) else float(word) for word in re.findall(NUMBER, attribute)]
        )
    return np.ravel(attribute)


def _declared_range(attrs: Attributes) -> tuple[Any, Any]:
    if len(both := numbers_in(attrs.get("valid_range", ()))) == 2:
        return both[0], both[1]
    lowest = numbers_in(attrs.get("valid_min", ()))
    highest = numbers_in(attrs.get("valid_max", ()))
    return lowest[0] if lowest.size == 1 else -np.inf, highest[0] if highest.size == 1 else np.inf


def _stored_range(
    attrs: Attributes, stored_type: np.dtype, scaling: tuple[float, float], unsigned: bool
) -> tuple[float, float]:
    declared = _declared_range(attrs)
    ends = np.array(declared, np.float64)
    given = np.isfinite(ends)
    if not given.any():
        return UNBOUNDED
    if stored_type.kind == "f":
        with np.errstate(over="ignore"):
            ends = ends.astype(stored_type)
    elif scaling != UNSCALED and any(np.isfinite(end) and np.asarray(end).dtype.kind == "f" for end in declared):
        # Against the conventions, many files give the range of whole numbers as unpacked values.
        scale, offset = scaling
        packed = np.sort(np.rint((ends - offset) / scale))
        fits = np.abs(packed[np.isfinite(packed)]).max() <= 2 * np.iinfo(stored_type).max
        ends = packed if fits else ends
    elif unsigned:
        ends[given] %= 2 ** (8 * stored_type.itemsize)
    return (float(ends[0]), float(ends[1])) if ends[0] <= ends[1] else UNBOUNDED
