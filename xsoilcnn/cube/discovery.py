"""Finding the rasters in a folder, an archive or the matches of a pattern, so that none is left out silently.

A *location* is the text that GDAL or xarray opens: a path, a URL, or a `/vsi` path into an archive.
"""

import logging
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePath

from xsoilcnn._core.checks import join_names
from xsoilcnn.cube.rasters import open_header

logger = logging.getLogger(__name__)

NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf", ".netcdf"}
# A file with one of these is a raster, so it is an error if it does not open.
RASTER_SUFFIXES = {
    *NETCDF_SUFFIXES,
    *(".tif", ".tiff", ".vrt", ".img", ".sdat", ".sg-grd-z", ".asc", ".bil", ".bip", ".bsq", ".flt", ".grd", ".ers"),
    *(".jp2", ".ecw", ".sid", ".kea", ".hgt", ".hdf", ".he5", ".grb", ".grb2", ".grib", ".grib2", ".zarr"),
}
# These files belong to another, so they are neither opened nor reported as left out.
SIDE_FILE_SUFFIXES = {
    *(".aux", ".xml", ".ovr", ".rrd", ".msk", ".prj", ".hdr", ".stx", ".clr", ".qml", ".cpg", ".dbf", ".shx"),
    *(".tfw", ".tifw", ".wld", ".pgw", ".jgw", ".rdc", ".ref", ".smp", ".gri", ".sgrd", ".mgrd", ".ige", ".rde"),
}
BACKUP_SUFFIXES = {".bak", ".old"}
# These are never tried, since GDAL would search a table for a grid of points.
TABLE_SUFFIXES = {".csv", ".tsv"}
# A folder with one of these files is a Zarr store, of version 3 or 2.
ZARR_MARKERS = {"zarr.json", ".zgroup"}
# A folder with hdr.adf, in any case, is an Esri grid.
ESRI_HEADER_GLOB = "[hH][dD][rR].[aA][dD][fF]"
# The entries of an archive that are no content: folders, and what macOS adds.
NO_CONTENT_PATTERN = r"/$|__MACOSX"
# GDAL's drivers for formats that are mostly pictures, and are rasters only if georeferenced.
PICTURE_DRIVERS = {"PNG", "JPEG", "GIF", "BMP", "WEBP", "PDF"}
# GDAL's drivers that take any file beside a header of the same name for its cells.
HEADER_DRIVERS = {"EHdr", "ENVI", "GenBin"}


def is_zarr(path: Path) -> bool:
    """Return whether a path is that of a Zarr store, by its suffix or its content."""
    return _suffix(path) == ".zarr" or any((path / marker).exists() for marker in ZARR_MARKERS)


def is_raster_name(name: str) -> bool:
    """Return whether a file's name has the suffix of a raster format."""
    return _suffix(name) in RASTER_SUFFIXES


def locations_of(path: Path) -> list[str]:
    """Return what to open for a file, an archive, a Zarr store or an Esri grid. Any other folder gives nothing."""
    if path.is_dir():
        if is_zarr(path):
            return [str(path)]
        esri_header = next(path.glob(ESRI_HEADER_GLOB), None)
        return [str(esri_header)] if esri_header else []
    if _suffix(path) == ".gz":
        return [f"/vsigzip/{path}"]
    if _suffix(path) == ".zip":
        members = _archive_members(path)
        rasters = _rasters_in_archive(members)
        if rasters:
            log_left_out(name for name in members if name not in rasters)
            return [f"/vsizip/{path}/{name}" for name in rasters]
    return [str(path)]


def rasters_among(paths: Iterable[Path]) -> list[str]:
    """Return the locations of the rasters among a folder's entries or a pattern's matches, sorted by path.

    A path counts by its suffix, or else if GDAL opens it. The others are logged.
    """
    visible = sorted(path for path in paths if not path.name.startswith("."))
    rasters = [path for path in visible if _is_surely_raster(path)]
    raster_stems = {path.with_suffix("") for path in rasters}
    left_out = []
    # Of the files that share a header, the largest holds the cells, so it is tried first.
    for path in sorted(set(visible) - set(rasters), key=_file_size, reverse=True):
        if path.is_file() and _suffix(path) in SIDE_FILE_SUFFIXES:
            continue
        if _suffix(path) == ".zip":
            _require_unpacked(path)
        elif _opens_as_raster(path, is_stem_taken=path.with_suffix("") in raster_stems):
            rasters.append(path)
            raster_stems.add(path.with_suffix(""))
            continue
        # ER Mapper keeps the cells in a file without a suffix, beside the .ers file.
        holds_cells = path.is_file() and path in raster_stems
        # A recursive pattern matches the rasters' folders as well.
        holds_rasters = any(path in raster.parents for raster in rasters)
        if not (holds_cells or holds_rasters):
            left_out.append(f"{path.name}/" if path.is_dir() else path.name)
    if rasters:
        log_left_out(left_out)
    return [location for path in sorted(rasters) for location in locations_of(path)]


def log_left_out(names: Iterable[str]) -> None:
    """Log the files and folders that are no predictors, other than side files."""
    reported = sorted(name for name in names if _suffix(name) not in SIDE_FILE_SUFFIXES)
    if reported:
        logger.warning(
            "Left out of the predictors: %s. Only the rasters directly in a folder are read, so name any others.",
            join_names(reported),
        )


def _suffix(path: str | PurePath) -> str:
    return PurePath(path).suffix.lower()


def _file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _is_surely_raster(path: Path) -> bool:
    """Return whether a path counts as a raster without being opened."""
    if path.is_dir():
        return bool(locations_of(path))
    if _suffix(path) == ".gz":
        has_unpacked_copy = path.with_suffix("").exists()
        return is_raster_name(path.stem) and not has_unpacked_copy
    return is_raster_name(path.name)


def _is_backup(path: Path) -> bool:
    """Return whether a file is named as a copy of another, such as dem.tif.1, dem.tif~ or dem.bak."""
    return is_raster_name(path.stem) or path.name.endswith("~") or _suffix(path) in BACKUP_SUFFIXES


def _opens_as_raster(path: Path, is_stem_taken: bool) -> bool:
    """Return whether GDAL finds a raster in a file. `is_stem_taken` if a raster differs from it only by its suffix."""
    if not path.is_file() or _is_backup(path) or _suffix(path) in TABLE_SUFFIXES:
        return False
    try:
        with open_header(str(path)) as raster:
            if raster.driver in PICTURE_DRIVERS:
                return not raster.transform.is_identity
            if raster.driver == "XYZ":
                # This driver also opens tables of points.
                return _suffix(path) == ".xyz"
            if raster.driver in HEADER_DRIVERS and is_stem_taken:
                return False
            return bool(raster.count or raster.subdatasets)
    except OSError:
        return False


def _archive_members(path: Path) -> list[str]:
    """Return the names of the files in a zip archive, and none if it is not one."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if not re.search(NO_CONTENT_PATTERN, name)]


def _rasters_in_archive(members: list[str]) -> list[str]:
    """Return the sorted names of the rasters among an archive's `members`."""
    names = set(members)
    # An Idrisi raster is told from reStructuredText by its header.
    idrisi = {name for name in names if name.endswith(".rst") and f"{name.removesuffix('.rst')}.rdc" in names}
    return sorted(name for name in names if is_raster_name(name) or name in idrisi)


def _require_unpacked(archive: Path) -> None:
    """Refuse an archive whose rasters do not lie beside it. They may be more predictors, or old ones, or maps."""
    names = [PurePath(member).name for member in _rasters_in_archive(_archive_members(archive))]
    packed_only = [name for name in names if not (archive.parent / name).exists()]
    if packed_only:
        raise ValueError(
            f"{archive.name} holds the rasters {join_names(packed_only, 3)}, which would be left out. If they are "
            "predictors, unpack it there. If not, move it, or name the predictors with a pattern such as '*.tif'."
        )
