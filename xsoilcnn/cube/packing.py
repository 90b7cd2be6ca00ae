"""From stored numbers to values: nodata, valid ranges, scale and offset, as the CF conventions define them."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xsoilcnn.cube.nodata import (
    CLASS_CODES,
    DOUBTFUL_BY_TYPE,
    DOUBTFUL_CODES,
    TYPE_LIMITS,
    UNDECLARED_ATTRIBUTE,
    USUAL_CODES,
    find_undeclared,
    holds,
)
from xsoilcnn.cube.predictors import ABSURD, is_categorical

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
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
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
    codes, doubtful_codes
        Undeclared nodata to mask, and to refuse.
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
    codes: tuple[float, ...] = ()
    doubtful_codes: tuple[float, ...] = ()

    @classmethod
    def from_attrs(cls, name: str, attrs: Attributes, encoding: Attributes, dtype: np.dtype) -> "Packing":
        scaling = scaling_of(attrs)
        stored_type = np.dtype(encoding.get("rasterio_dtype", encoding.get("dtype", dtype)))
        is_whole = stored_type.kind in "iu"
        unsigned = stored_type.kind == "i" and str({**encoding, **attrs}.get("_Unsigned")).lower() == "true"
        if unsigned:
            stored_type = np.dtype(f"u{stored_type.itemsize}")
        applied = scaling_of(encoding) if scaling == UNSCALED and is_whole else UNSCALED
        any_scaling = applied if scaling == UNSCALED else scaling
        declared = [attrs[key] for key in NODATA_ATTRIBUTES if attrs.get(key) is not None]
        nodata = [float(value) for values in declared for value in np.ravel(values) if not np.isnan(float(value))]
        gaps = _flags(attrs).tolist() if marks_gaps(attrs, encoding) else []
        if unsigned:
            nodata = [value % 2 ** (8 * stored_type.itemsize) for value in nodata]
            gaps = [value % 2 ** (8 * stored_type.itemsize) for value in gaps]

        codes: tuple[float, ...] = USUAL_CODES
        doubtful: tuple[float, ...] = DOUBTFUL_CODES
        if not nodata and all(encoding.get(key) is None for key in NODATA_ATTRIBUTES):
            doubtful += DOUBTFUL_BY_TYPE.get(stored_type.name, ())
        elif any_scaling != UNSCALED:
            # Packing spreads the values over their whole type.
            codes = tuple(code for code in codes if code not in TYPE_LIMITS)
        if attrs.get(UNDECLARED_ATTRIBUTE) == "none":
            codes = doubtful = ()

        packing = cls(
            name,
            tuple(nodata),
            *scaling,
            unsigned=unsigned,
            valid=_stored_range(attrs, stored_type, any_scaling, unsigned),
            valid_is_sure=dtype.kind != "f" or is_as_read(encoding),
            applied=applied,
            gaps=tuple(gaps),
            codes=codes,
            doubtful_codes=doubtful,
        )
        return packing.for_classes() if is_categorical(attrs) and not gaps else packing

    def for_classes(self) -> "Packing":
        return replace(self, codes=tuple(code for code in self.codes if code in CLASS_CODES), doubtful_codes=())

    def declared_only(self) -> "Packing":
        return replace(self, codes=(), doubtful_codes=())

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
        masks = [holds(block, tag) for tag in self.nodata]
        stored = block
        if self.applied != UNSCALED:
            scale, offset = self.applied
            stored = np.rint((block.astype(np.float64) - offset) / scale)
        masks += [holds(stored, flag) for flag in self.gaps]
        if self.valid != UNBOUNDED:
            masks.append(self._find_invalid(stored))
        missing = np.any(masks, axis=0) if masks else None
        if missing is not None and not missing.any():
            missing = None
        if not self.codes or block.dtype.kind == "b":
            return missing
        known = stored if missing is None else np.where(missing, np.nan, stored)
        remedy = f"xs.open_predictors(..., nodata={{{self.name!r}: {{}}}})"
        undeclared = find_undeclared(known, f"Layer {self.name!r}", remedy, self.codes, self.doubtful_codes)
        if undeclared is None:
            return missing
        return undeclared if missing is None else undeclared | missing

    def _find_invalid(self, stored: np.ndarray) -> np.ndarray:
        lowest, highest = self.valid
        invalid = (stored < lowest) | (stored > highest)
        if self.valid_is_sure:
            return invalid
        # With every value outside, the range is plainly that of other units.
        if invalid.any() and ((stored >= lowest) & (stored <= highest)).any():
            raise ValueError(
                f"Layer {self.name!r} holds values outside its valid range, {lowest:g} to {highest:g}. It is not as "
                "it was read from a file, so that range may be out of date. Open the file with xs.open_predictors, "
                "or mask those values with .where(...). If they are real, remove the range with .drop_attrs()."
            )
        return np.zeros_like(invalid)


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
    return is_scaled or bool(((flags < lowest) | (flags > highest)).all())


def without_absurd(values: np.ndarray) -> np.ndarray:
    """Mask the fills of other formats, such as -3.4e38, which resampling would blend with their neighbours."""
    absurd = np.abs(values) >= ABSURD
    return np.where(absurd, np.float32("nan"), values) if absurd.any() else values


def _flags(attrs: Attributes) -> np.ndarray:
    return numbers_in(attrs.get("flag_values", ())).astype(np.float64)


def numbers_in(attribute: Any) -> np.ndarray:
    """An attribute's numbers. Files of some producers, and all GeoTIFFs, hold them as text."""
    if isinstance(attribute, str):
        return np.array([float(word) if "." in word else int(float(word)) for word in re.findall(NUMBER, attribute)])
    return np.ravel(attribute)


def _declared_range(attrs: Attributes) -> tuple[Any, Any]:
    if len(both := numbers_in(attrs.get("valid_range", ()))) == 2:
        return both[0], both[1]
    lowest = numbers_in(attrs.get("valid_min", ()))
    highest = numbers_in(attrs.get("valid_max", ()))
    return lowest[0] if lowest.size else -np.inf, highest[0] if highest.size else np.inf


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
