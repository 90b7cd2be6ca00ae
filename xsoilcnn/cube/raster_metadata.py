"""What a raster's header and side files say: its place, which bands hold data, their packing and their legends.

Throughout, `raster` is an open rasterio dataset, bands are numbered from 1, and `label` is what messages call the file.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from pyproj import CRS
from pyproj.exceptions import CRSError
from rasterio.enums import ColorInterp, MaskFlags

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.formats import MODEL_ATTRIBUTE
from xsoilcnn.cube.nodata import UNDECLARED_ATTRIBUTE
from xsoilcnn.cube.packing import RANGE_ATTRIBUTES, UNSCALED, Scaling, numbers_in
from xsoilcnn.cube.predictors import TYPE_ATTRIBUTE

logger = logging.getLogger(__name__)

# A raster that was converted from NetCDF or HDF, or written by `to_cog`, has these in its metadata.
NUMERIC_TAGS = (*RANGE_ATTRIBUTES, "_FillValue", "missing_value", "flag_values")
TEXT_TAGS = ("flag_meanings", "summable", "units", TYPE_ATTRIBUTE, UNDECLARED_ATTRIBUTE, MODEL_ATTRIBUTE)
# The type of a layer whose file has a legend. `open_predictors` takes it as categorical, unless told otherwise.
LEGEND_TYPE = "legend"

# In lower case, the descriptions of a band that may be an alpha band, whatever GDAL calls it.
ALPHA_NAMES = {"alpha", "datamask"}
# An alpha band is judged by a sample of so many rows and columns.
ALPHA_SAMPLE_SHAPE = (32, 32)
# What an alpha band holds where there is data: the largest number of its type.
OPAQUE_VALUES = (255, 32767, 65535)
# At least this share of an alpha band's nonzero cells is opaque.
MIN_OPAQUE_SHARE = 0.8

# GDAL's number for a column of text in an attribute table.
TEXT_FIELD_TYPE = "2"
# A palette with up to so many colours may be a legend however alike they are.
MAX_SHORT_PALETTE = 32
# Out of 255. A long colour ramp changes by at most so much from one value to the next.
MAX_RAMP_STEP = 16
# A short colour ramp has at least so many colours.
MIN_RAMP_COLOURS = 8
# Out of 255. Its steps may be large, but each differs from the last by at most so much.
MAX_RAMP_BEND = 3


def require_north_up(raster: Any, label: str) -> None:
    """Refuse a raster that has no transform, or a rotated one."""
    if raster.transform.is_identity:
        control_points, _ = raster.gcps
        if control_points or raster.rpcs:
            raise ValueError(
                f"{label} is placed by control points or RPCs, so its cells form no regular grid. "
                "Put it on one first, for example with gdalwarp."
            )
        raise ValueError(
            f"{label} is not georeferenced: it has no transform to give its place and cell size. "
            "Keep its world file or header beside it, or export it again as a GeoTIFF."
        )
    if raster.transform.b or raster.transform.d:
        raise ValueError(f"{label} is rotated. Make it north-up first, for example with gdalwarp.")


def read_crs_wkt(raster: Any, file: Path) -> str:
    """Return the raster's CRS as WKT, from the raster itself or from a .prj file beside `file`."""
    if raster.crs:
        return raster.crs.to_wkt()
    # ArcGIS reads this file beside a raster of any format, and GDAL only for a few.
    for side_file in (file.with_suffix(".prj"), file.with_suffix(".PRJ")):
        if side_file.is_file():
            try:
                return CRS.from_user_input(side_file.read_text(encoding="utf-8-sig", errors="replace")).to_wkt()
            except CRSError:
                raise ValueError(f"{side_file.name} holds no CRS that PROJ knows. Export {file.name} again.") from None
    raise ValueError(
        f"{file.name} has no CRS. Write it into the file, for example with `rio edit-info --crs EPSG:... {file.name}`."
    )


def has_mask_band(raster: Any) -> bool:
    """Return whether the raster has a mask other than those that GDAL derives from a nodata value or an alpha band."""
    return any(
        flags not in ([MaskFlags.all_valid], [MaskFlags.nodata]) and MaskFlags.alpha not in flags
        for flags in raster.mask_flag_enums
    )


def is_alpha_band(raster: Any, band: int) -> bool:
    """Return whether a band says where the others have data.

    GDAL calls the last of any four bands of bytes alpha, so the values have to bear it out.
    """
    name = (raster.descriptions[band - 1] or "").lower()
    is_marked = raster.colorinterp[band - 1] == ColorInterp.alpha and name in {"", "mask"}
    if raster.count == 1 or not (is_marked or name in ALPHA_NAMES):
        return False
    sample = raster.read(band, out_shape=tuple(np.minimum(raster.shape, ALPHA_SAMPLE_SHAPE)))
    if not sample.any():
        # Under a transparent alpha band the others are blank. If they vary, this is a layer that is mostly 0.
        return len(np.unique(raster.read(1, out_shape=sample.shape))) == 1
    # A band that is named as a mask may also hold 0 and 1.
    opaque_values = (*OPAQUE_VALUES, 1) if name else OPAQUE_VALUES
    n_opaque = np.isin(sample, opaque_values).sum()
    return bool(n_opaque >= MIN_OPAQUE_SHARE * np.count_nonzero(sample))


def envi_bad_bands(raster: Any, label: str) -> list[int]:
    """Return the bands that an ENVI header marks as bad, such as those that water vapour absorbs."""
    is_good = numbers_in(raster.tags(ns="ENVI").get("bbl", ""))
    if len(is_good) != raster.count or is_good.all():
        return []
    if not is_good.any():
        raise ValueError(f"The header of {label} marks every band as bad. Correct or delete its line 'bbl'.")
    bands = (np.flatnonzero(is_good == 0) + 1).tolist()
    logger.warning("The header of %s marks the bands %s as bad, so they are no predictors.", label, join_names(bands))
    return bands


def read_saga_header(raster: Any) -> dict[str, str]:
    """Return the entries of a local SAGA grid's header, and none for another raster.

    GDAL reads neither its scale nor a range of nodata.
    """
    if raster.driver != "SAGA":
        return {}
    for file in map(Path, raster.files):
        if file.suffix.lower() == ".sgrd" and file.is_file():
            entries = [line.partition("=") for line in file.read_text(encoding="latin-1").splitlines()]
            # Numbers may have a decimal comma.
            return {key.strip(): value.strip().replace(",", ".") for key, _, value in entries}
    return {}


def saga_scaling(header: Mapping[str, str]) -> dict[str, float]:
    """Return the scale and the offset in a SAGA header, as CF's attributes. A scale of 0 means none."""
    return {"scale_factor": float(header.get("Z_FACTOR", 1)) or 1.0, "add_offset": float(header.get("Z_OFFSET", 0))}


def saga_nodata_range(header: Mapping[str, str]) -> tuple[np.number, np.number] | None:
    """Return the ends of the range that a SAGA header gives as nodata, or None if it gives at most one value."""
    ends = np.unique(numbers_in(header.get("NODATA_VALUE", "")))
    return (ends[0], ends[1]) if len(ends) == 2 else None


def band_names(raster: Any, bands: Sequence[int], stem: str) -> list[str]:
    """Name the data `bands` by their descriptions or numbers, and the only band of a file by its `stem`."""
    descriptions = [raster.descriptions[band - 1] for band in bands]
    if len(bands) > 1:
        return [description or f"{stem}_{band}" for band, description in zip(bands, descriptions, strict=True)]
    description = descriptions[0]
    # `to_cog` escapes in a file's name what some file systems refuse.
    is_stem_unescaped = description == unquote(stem)
    if description and (is_stem_unescaped or raster.count > 1):
        return [description]
    return [stem]


def band_attributes(raster: Any, band: int, has_legend: bool) -> dict[str, Any]:
    """Return a band's nodata, packing, units and type, as the attributes of a layer."""
    tags = _band_tags(raster, band)
    attrs: dict[str, Any] = {key: numbers_in(tags[key]).tolist() for key in NUMERIC_TAGS if key in tags}
    attrs |= {key: tags[key] for key in TEXT_TAGS if key in tags}

    stored_type = np.dtype(raster.dtypes[band - 1])
    nodata = raster.nodatavals[band - 1]
    if nodata is not None:
        # A float is rounded now, since the band may be read in a wider type.
        with np.errstate(over="ignore"):
            attrs["nodata"] = float(stored_type.type(nodata)) if stored_type.kind == "f" else nodata

    scaling = (raster.scales[band - 1], raster.offsets[band - 1])
    # Tags count only for whole numbers. Floats may have been unpacked by whatever copied the tags.
    if scaling == UNSCALED and stored_type.kind in "iu":
        scaling = _scaling_in_tags(tags)
    attrs["scale_factor"], attrs["add_offset"] = scaling

    units = raster.units[band - 1]
    if units:
        attrs["units"] = units
    if has_legend and scaling == UNSCALED:
        attrs.setdefault(TYPE_ATTRIBUTE, LEGEND_TYPE)
    return attrs


def _band_tags(raster: Any, band: int) -> dict[str, str]:
    """Return a band's own tags, over those of the file that apply to it."""
    file_tags = raster.tags()
    if raster.count > 1:
        # A stack inherits the file's tags from its first layer, whose numbers say nothing of the others.
        file_tags = {key: value for key, value in file_tags.items() if key in TEXT_TAGS}
    return file_tags | raster.tags(band)


def _scaling_in_tags(tags: Mapping[str, str]) -> Scaling:
    """Return the scale and the offset that a conversion from NetCDF or HDF left in the tags."""
    scale = numbers_in(tags.get("scale_factor", ""))
    offset = numbers_in(tags.get("add_offset", ""))
    # A scale above 1 is not trusted, since some MODIS products give a divisor there.
    if scale.size != 1 or not 0 < scale[0] < 1:
        return UNSCALED
    return scale[0], offset[0] if offset.size == 1 else 0.0


def bands_with_legends(raster: Any) -> set[int]:
    """Return the bands that have a legend, of colours or of names, and so hold classes."""
    palette_bands = [band for band, kind in enumerate(raster.colorinterp, 1) if kind == ColorInterp.palette]
    bands = {band for band in palette_bands if _is_legend_palette(raster.colormap(band))}
    is_pcraster_nominal = raster.tags().get("PCRASTER_VALUESCALE") == "VS_NOMINAL"
    if is_pcraster_nominal or _has_esri_class_names(raster):
        bands.add(1)
    return bands | _bands_with_class_names(raster)


def _is_legend_palette(palette: dict[int, tuple[int, ...]]) -> bool:
    """Tell a palette with a colour for each class from a ramp for a measurement, such as tree cover in percent."""
    colours = _used_colours(palette)
    if len(colours) < 2:
        return False
    if len(colours) < MIN_RAMP_COLOURS:
        return True
    if len(colours) <= MAX_SHORT_PALETTE:
        bends = np.abs(np.diff(colours, n=2, axis=0)).max(axis=1)
        return bool(np.median(bends) > MAX_RAMP_BEND)
    steps = np.abs(np.diff(colours, axis=0)).max(axis=1)
    return bool(np.median(steps) > MAX_RAMP_STEP)


def _used_colours(palette: dict[int, tuple[int, ...]]) -> np.ndarray:
    """Return a palette's (n_colours, 3) RGB values in the order of their codes, without its unused entries."""
    colours = np.array([palette[code][:3] for code in sorted(palette)])
    # Formats fill the unused entries with one colour, which is mostly black.
    distinct, counts = np.unique(colours, axis=0, return_counts=True)
    if counts.max() == 1:
        return colours
    filler = distinct[counts.argmax()]
    return colours[(colours != filler).any(axis=1)]


def _has_esri_class_names(raster: Any) -> bool:
    """Return whether ArcGIS's table beside the raster has text. Any raster of whole numbers gets one of counts."""
    import pyogrio

    table = Path(f"{raster.name}.vat.dbf")
    return table.is_file() and "object" in pyogrio.read_info(table)["dtypes"]


def _bands_with_class_names(raster: Any) -> set[int]:
    """Return the bands that name several classes, as categories or in an attribute table."""
    # rasterio reads neither, but a VRT of any format lists both.
    with rasterio.MemoryFile(ext="vrt") as memory:
        rasterio.shutil.copy(raster, memory.name, driver="VRT")
        vrt = ElementTree.fromstring(memory.read().decode(errors="replace"))
    elements = vrt.findall("VRTRasterBand")
    return {band for band, element in enumerate(elements, 1) if len(_class_names(element)) > 1}


def _class_names(band: ElementTree.Element) -> set[str]:
    """Return the category names of a VRT's band, and all text in its attribute table."""
    names = [category.text for category in band.iterfind("CategoryNames/Category")]
    fields = band.findall("GDALRasterAttributeTable/FieldDefn")
    text_columns = [column for column, field in enumerate(fields) if field.findtext("Type") == TEXT_FIELD_TYPE]
    for row in band.iterfind("GDALRasterAttributeTable/Row"):
        names += [row[column].text for column in text_columns]
    return {name for name in names if name is not None}
