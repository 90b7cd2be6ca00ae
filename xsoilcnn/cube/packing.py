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
    distant_codes,
    equals_code,
)
from xsoilcnn.cube.predictors import FILL_THRESHOLD, Predictor, is_categorical

Attributes = Mapping[Hashable, Any]
# A scale and an offset: value = stored number × scale + offset.
Scaling = tuple[float, float]

UNSCALED = (1.0, 0.0)
UNBOUNDED = (-np.inf, np.inf)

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

# A layer in one of these units is a measurement, so its flags are no classes.
MEASUREMENT_UNITS = {"%", "percent", "K", "m", "cm", "mm"}
# More distinct values than this outside a valid range are data, and not flags.
MAX_FLAGS = 32
# A number in text. A minus right after a digit joins the ends of a range, as in "0-100".
NUMBER_PATTERN = r"(?:(?<!\d)-)?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# A whole number that int64 holds.
INTEGER_PATTERN = r"-?\d{1,18}"


@dataclass(frozen=True)
class Packing:
    """What remains to be applied to a layer, to turn its numbers into values.

    xarray and rioxarray move nodata, scale and offset to `encoding` as they apply them, so taking those from `attrs`
    alone never scales a layer twice. They leave the valid range behind, in stored numbers.

    Attributes
    ----------
    name
        What messages call the layer.
    nodata
        The numbers that are declared to be missing.
    scale, offset
        The scaling that is still to be applied.
    is_unsigned
        Whether signed integers stand for unsigned ones, as CF's `_Unsigned` says.
    valid_range
        The lowest and the highest stored number that is a value.
    is_range_reliable
        False if the layer was changed after it was read, so that its valid range may be out of date.
    applied_scaling
        The scaling that was applied to the stored whole numbers already.
    gap_flags
        Stored numbers that flag a gap, such as cloud or sea.
    search
        How to look for undeclared nodata among the stored numbers, if at all.
    """

    name: str
    nodata: tuple[float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    is_unsigned: bool = False
    valid_range: tuple[float, float] = UNBOUNDED
    is_range_reliable: bool = True
    applied_scaling: Scaling = UNSCALED
    gap_flags: tuple[float, ...] = ()
    search: NodataSearch | None = None

    @classmethod
    def from_attrs(cls, name: str, attrs: Attributes, encoding: Attributes, dtype: np.dtype) -> "Packing":
        """Read the packing of a layer from its attributes, its `encoding`, and the `dtype` that it has now."""
        stored_type, is_unsigned = _stored_type(attrs, encoding, dtype)

        scale, offset = scaling_of(attrs)
        stored_scaling = (scale, offset)
        applied_scaling = UNSCALED
        if stored_scaling == UNSCALED and stored_type.kind in "iu":
            stored_scaling = applied_scaling = scaling_of(encoding)

        nodata = _declared_nodata(attrs)
        gap_flags = _flag_values(attrs).tolist() if flags_mark_gaps(attrs, encoding) else []
        if is_unsigned:
            nodata = [_as_unsigned(number, stored_type) for number in nodata]
            gap_flags = [_as_unsigned(number, stored_type) for number in gap_flags]

        search = None
        if attrs.get(UNDECLARED_ATTRIBUTE) != "none" and dtype.kind != "b":
            has_nodata = bool(nodata) or any(encoding.get(key) is not None for key in NODATA_ATTRIBUTES)
            search = _nodata_search(name, stored_type, has_nodata, is_scaled=stored_scaling != UNSCALED)
            if is_categorical(attrs) and not gap_flags:
                search = search.for_classes()

        return cls(
            name=name,
            nodata=tuple(nodata),
            scale=scale,
            offset=offset,
            is_unsigned=is_unsigned,
            valid_range=_stored_range(attrs, stored_type, stored_scaling, is_unsigned),
            is_range_reliable=dtype.kind != "f" or is_as_read(encoding),
            applied_scaling=applied_scaling,
            gap_flags=tuple(gap_flags),
            search=search,
        )

    @property
    def stored_scaling(self) -> Scaling:
        """The scale and offset from stored numbers to values, whether or not they were applied."""
        return (self.scale, self.offset) if self.applied_scaling == UNSCALED else self.applied_scaling

    def for_predictor(self, predictor: Predictor, training_values: np.ndarray | None) -> "Packing":
        """Return the packing whose search for undeclared nodata follows a predictor's rules.

        With `training_values`, these decide which codes are masked, so that every tile of a map is judged alike.
        """
        search = self.search
        if search is None:
            return self
        scale, offset = self.stored_scaling
        if predictor.type == "categorical":
            search = search.for_classes()
        if predictor.nodata is not None:
            search = replace(search, never_refuse=((predictor.nodata - offset) / scale,))
        if predictor.na_below is not None:
            # Whatever lies below is masked anyway, and it is there that codes are to be expected.
            search = search.without_refusals()
        if training_values is not None:
            stored = (training_values.astype(np.float64) - offset) / scale
            distant = distant_codes(stored, search.mask_if_distant)
            # A code that the model was trained on is a value. Unpacking has rounded it.
            unseen = [code for code in distant if not np.isclose(stored, code, rtol=1e-4, atol=0).any()]
            search = replace(search, mask_if_distant=(), mask_always=tuple(unseen))
        return replace(self, search=search)

    def unpack(self, block: np.ndarray) -> np.ndarray:
        """Return the values of a block of the layer in float32, with NaN for nodata."""
        if self.is_unsigned and block.dtype.kind == "i":
            block = block.view(f"u{block.itemsize}")
        values = block
        with np.errstate(over="ignore"):
            if (self.scale, self.offset) != UNSCALED:
                values = values * np.float64(self.scale) + self.offset
            values = values.astype(np.float32, copy=False)
        missing = self._find_missing(block)
        return values if missing is None else np.where(missing, np.float32("nan"), values)

    def _find_missing(self, block: np.ndarray) -> np.ndarray | None:
        """Mark the missing cells, or return None if there are none. Each rule judges only what the others left."""
        stored = block
        if self.applied_scaling != UNSCALED:
            scale, offset = self.applied_scaling
            stored = np.rint((block.astype(np.float64) - offset) / scale)
        masks = [equals_code(block, code) for code in self.nodata]
        masks += [equals_code(stored, flag) for flag in self.gap_flags]
        missing = _union(masks)
        if self.valid_range != UNBOUNDED:
            invalid = self._find_invalid(_with_nan(stored, missing))
            missing = _union([missing, invalid])
        if self.search is not None:
            undeclared = self.search.find(_with_nan(stored, missing))
            missing = _union([missing, undeclared])
        return missing

    def _find_invalid(self, stored: np.ndarray) -> np.ndarray | None:
        """Mark the numbers outside the valid range, or return None. Raise if the range may be out of date."""
        lowest, highest = self.valid_range
        invalid = (stored < lowest) | (stored > highest)
        if not invalid.any():
            return None
        n_valid = np.count_nonzero((stored >= lowest) & (stored <= highest))
        if self.is_range_reliable:
            # Flags take a few values. A range that rules out most of a varied layer is that of its source.
            rules_out_most = invalid.sum() > n_valid and len(np.unique(stored[invalid])) > MAX_FLAGS
            if not rules_out_most:
                return invalid
        elif n_valid == 0:
            # With every value of a derived layer outside, the range is plainly that of other units.
            return None
        raise ValueError(
            f"Layer {self.name!r} holds values outside its valid range, {lowest:g} to {highest:g}, which may be out of "
            "date: a layer inherits it from the one that it was derived from. If the values are real, keep them with "
            f"xs.open_predictors(..., nodata={{{self.name!r}: False}}). If not, mask them with .where(...)."
        )


def scaling_of(attrs: Attributes) -> Scaling:
    """Return the scale and the offset in a layer's attributes or encoding."""
    return float(attrs.get("scale_factor", 1.0)), float(attrs.get("add_offset", 0.0))


def is_as_read(encoding: Attributes) -> bool:
    """Return whether a layer is as its file gave it. Arithmetic keeps a layer's attributes, but not its encoding."""
    return "dtype" in encoding or "rasterio_dtype" in encoding


def flags_mark_gaps(attrs: Attributes, encoding: Attributes) -> bool:
    """Return whether `flag_values` name the gaps of a measurement, such as cloud and sea, and not classes."""
    flags = _flag_values(attrs)
    if not flags.size:
        return False
    is_scaled = scaling_of(attrs) != UNSCALED or scaling_of(encoding) != UNSCALED
    if is_scaled or str(attrs.get("units")) in MEASUREMENT_UNITS:
        return True
    lowest, highest = _declared_range(attrs)
    return bool(((flags < lowest) | (flags > highest)).all())


def mask_fills(values: np.ndarray) -> np.ndarray:
    """Mask the huge fill values of other formats, such as -3.4e38, which resampling would blend into other cells."""
    is_fill = np.abs(values) >= FILL_THRESHOLD
    return np.where(is_fill, np.float32("nan"), values) if is_fill.any() else values


def numbers_in(attribute: Any) -> np.ndarray:
    """Return an attribute's numbers as a flat array. Some producers' files, and all GeoTIFFs, hold them as text."""
    if not isinstance(attribute, str):
        return np.ravel(attribute)
    words = re.findall(NUMBER_PATTERN, attribute)
    return np.array([int(word) if re.fullmatch(INTEGER_PATTERN, word) else float(word) for word in words])


def _stored_type(attrs: Attributes, encoding: Attributes, dtype: np.dtype) -> tuple[np.dtype, bool]:
    """Return the type of the stored numbers, and whether `_Unsigned` made it of a signed one."""
    stored_type = np.dtype(encoding.get("rasterio_dtype", encoding.get("dtype", dtype)))
    unsigned_mark = attrs.get("_Unsigned", encoding.get("_Unsigned"))
    if stored_type.kind == "i" and str(unsigned_mark).lower() == "true":
        return np.dtype(f"u{stored_type.itemsize}"), True
    return stored_type, False


def _as_unsigned(numbers: Any, stored_type: np.dtype) -> Any:
    """Read signed numbers as unsigned ones of the same bits, so that a byte of -1 becomes 255."""
    return numbers % 2 ** (8 * stored_type.itemsize)


def _declared_nodata(attrs: Attributes) -> list[float]:
    """Return the numbers that the attributes declare to be missing, other than NaN."""
    nodata = []
    for key in NODATA_ATTRIBUTES:
        if attrs.get(key) is not None:
            nodata += [float(number) for number in numbers_in(attrs[key])]
    return [number for number in nodata if not np.isnan(number)]


def _flag_values(attrs: Attributes) -> np.ndarray:
    return numbers_in(attrs.get("flag_values", ())).astype(np.float64)


def _nodata_search(name: str, stored_type: np.dtype, has_nodata: bool, is_scaled: bool) -> NodataSearch:
    """Return the search for undeclared nodata that suits how a layer is stored."""
    search = NodataSearch(subject=f"Layer {name!r}", remedy=f"xs.open_predictors(..., nodata={{{name!r}: {{}}}})")
    if not has_nodata:
        return replace(search, refuse_if_isolated=BYTE_CODES.get(stored_type.name, ()))
    if is_scaled:
        # Packing spreads the values over their whole type, so its ends are values.
        codes = tuple(code for code in USUAL_CODES if code not in TYPE_LIMITS)
        return replace(search, mask_if_distant=codes, refuse_if_common=codes, refuse_if_isolated=None)
    return search


def _declared_range(attrs: Attributes) -> tuple[Any, Any]:
    """Return the ends of the valid range, in the types that the attributes give. An open end is infinite."""
    valid_range = numbers_in(attrs.get("valid_range", ()))
    if len(valid_range) == 2:
        return valid_range[0], valid_range[1]
    valid_min = numbers_in(attrs.get("valid_min", ()))
    valid_max = numbers_in(attrs.get("valid_max", ()))
    lowest = valid_min[0] if valid_min.size == 1 else -np.inf
    highest = valid_max[0] if valid_max.size == 1 else np.inf
    return lowest, highest


def _stored_range(attrs: Attributes, stored_type: np.dtype, scaling: Scaling, is_unsigned: bool) -> tuple[float, float]:
    """Return the valid range in stored numbers. One whose ends are the wrong way round is disregarded."""
    declared = _declared_range(attrs)
    ends = np.array(declared, np.float64)
    is_finite = np.isfinite(ends)
    if not is_finite.any():
        return UNBOUNDED
    has_float_end = any(np.isfinite(end) and np.asarray(end).dtype.kind == "f" for end in declared)
    if stored_type.kind == "f":
        # Rounded as the cells were, so that a cell on an end stays valid.
        with np.errstate(over="ignore"):
            ends = ends.astype(stored_type)
    elif scaling != UNSCALED and has_float_end:
        ends = _pack_range(ends, stored_type, scaling)
    elif is_unsigned:
        ends[is_finite] = _as_unsigned(ends[is_finite], stored_type)
    lowest, highest = ends.tolist()
    return (lowest, highest) if lowest <= highest else UNBOUNDED


def _pack_range(ends: np.ndarray, stored_type: np.dtype, scaling: Scaling) -> np.ndarray:
    """Convert a range of values to stored whole numbers. Against the conventions, many files give it as values.

    If the result is far beyond the stored type, the range was one of stored numbers after all.
    """
    scale, offset = scaling
    packed = np.sort(np.rint((ends - offset) / scale))
    fits_type = np.abs(packed[np.isfinite(packed)]).max() <= 2 * np.iinfo(stored_type).max
    return packed if fits_type else ends


def _union(masks: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """Mark what any of the `masks` marks, or return None if that is nothing."""
    nonempty = [mask for mask in masks if mask is not None and mask.any()]
    return reduce(np.logical_or, nonempty) if nonempty else None


def _with_nan(values: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    return values if missing is None else np.where(missing, np.nan, values)
