"""Whether a raster's legend, be it names, a table of attributes or of colours, marks a band as class codes."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp

# GDAL's number for a column of text in an attribute table.
TEXT_FIELD = "2"
# A palette with up to so many colours, one to a code, may be a legend however alike they are.
FEW_COLOURS = 32
# Of 255. A ramp changes less than this from one value to the next.
MAX_RAMP_STEP = 16
# A ramp has at least so many colours, and its steps change by at most so much.
MIN_RAMP, MAX_BEND = 8, 3


def bands_of_classes(raster: Any) -> set[int]:
    """Return the numbers of the bands of an open raster that hold classes."""
    coloured = {band for band, kind in enumerate(raster.colorinterp, 1) if kind == ColorInterp.palette}
    bands = {band for band in coloured if _is_legend(raster.colormap(band))}
    if raster.tags().get("PCRASTER_VALUESCALE") == "VS_NOMINAL" or _has_esri_names(Path(f"{raster.name}.vat.dbf")):
        bands.add(1)
    return bands | _bands_with_names(raster)


def _is_legend(palette: dict[int, tuple[int, ...]]) -> bool:
    """Tell a colour for each class from a ramp for a measurement, such as tree cover in percent."""
    colours = np.array([palette[code][:3] for code in sorted(palette)])
    # Formats fill the unused entries with one colour, which is mostly black.
    distinct, counts = np.unique(colours, axis=0, return_counts=True)
    if counts.max() > 1:
        colours = colours[(colours != distinct[counts.argmax()]).any(axis=1)]
    if len(colours) < 2:
        return False
    is_gradual = len(colours) >= MIN_RAMP and np.median(np.abs(np.diff(colours, 2, axis=0)).max(axis=1)) <= MAX_BEND
    if len(colours) <= FEW_COLOURS:
        # A short ramp takes large steps, but steady ones.
        return not is_gradual
    return bool(np.median(np.abs(np.diff(colours, axis=0)).max(axis=1)) > MAX_RAMP_STEP)


def _bands_with_names(raster: Any) -> set[int]:
    """rasterio reads neither category names nor attribute tables, but a VRT of any format lists both."""
    with rasterio.MemoryFile(ext="vrt") as memory:
        rasterio.shutil.copy(raster, memory.name, driver="VRT")
        root = ElementTree.fromstring(memory.read().decode(errors="replace"))
    named = set()
    for number, band in enumerate(root.findall("VRTRasterBand"), 1):
        names = {category.text for category in band.iterfind("CategoryNames/Category")}
        fields = band.findall("GDALRasterAttributeTable/FieldDefn")
        texts = [at for at, field in enumerate(fields) if field.findtext("Type") == TEXT_FIELD]
        names |= {row[at].text for row in band.iterfind("GDALRasterAttributeTable/Row") for at in texts}
        if len(names - {None}) > 1:
            named.add(number)
    return named


def _has_esri_names(table: Path) -> bool:
    """ArcGIS writes a table of counts for any raster of whole numbers. Only one of classes has text in it."""
    import pyogrio

    return table.is_file() and "object" in pyogrio.read_info(table)["dtypes"]
