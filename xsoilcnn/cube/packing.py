"""From stored numbers to values: nodata, scale and offset."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")
PACKING_ATTRIBUTES = (*NODATA_ATTRIBUTES, "scale_factor", "add_offset", "scales", "offsets", "_Unsigned")
# They describe the stored numbers, and would mislead whatever reads the unpacked ones.
STALE_ATTRIBUTES = {
    *PACKING_ATTRIBUTES,
    "grid_mapping",
    "coordinates",
    "valid_range",
    "valid_min",
    "valid_max",
}
# Values that producers use for nodata, and often forget to declare.
COMMON_NODATA = (-999, -9999, -99999, -999999, -32767, -32768, -2147483648, 32767, 65535, 4294967295)


@dataclass(frozen=True)
class Packing:
    """What remains to be applied to a layer.

    xarray and rioxarray move these attributes to `encoding` as they apply them, so reading them
    from `attrs` alone never scales a layer twice.
    """

    nodata: tuple[float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    unsigned: bool = False

    @classmethod
    def of(cls, attrs: Mapping[Hashable, Any]) -> "Packing":
        declared = [attrs[key] for key in NODATA_ATTRIBUTES if attrs.get(key) is not None]
        nodata = [float(value) for values in declared for value in np.ravel(values)]
        return cls(
            tuple(value for value in nodata if not np.isnan(value)),
            float(attrs.get("scale_factor", 1.0)),
            float(attrs.get("add_offset", 0.0)),
            str(attrs.get("_Unsigned")).lower() == "true",
        )

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Return float32 values, with NaN for nodata."""
        values = stored.view(f"u{stored.itemsize}") if self.unsigned and stored.dtype.kind == "i" else stored
        with np.errstate(over="ignore"):
            if (self.scale, self.offset) != (1.0, 0.0):
                values = values * np.float64(self.scale) + self.offset
            values = values.astype(np.float32, copy=bool(self.nodata))
            for tag in self.nodata:
                # A float64 tag such as -3.4e38 equals a float32 cell only after rounding.
                values[stored == (stored.dtype.type(tag) if stored.dtype.kind == "f" else tag)] = np.nan
        return values
