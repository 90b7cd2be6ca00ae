"""Which files of a folder are rasters. Whatever else it holds is named, or belongs to one of them."""

import logging
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePath

from xsoilcnn._checks import listing
from xsoilcnn.cube.rasters import open_header

logger = logging.getLogger(__name__)

NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf", ".netcdf"}
# A file with one of these is a raster, so it is an error if it does not open.
RASTER_SUFFIXES = {
    *NETCDF_SUFFIXES,
    *(".tif", ".tiff", ".vrt", ".img", ".sdat", ".sg-grd-z", ".asc", ".bil", ".bip", ".bsq", ".flt", ".grd", ".ers"),
    *(".jp2", ".ecw", ".sid", ".kea", ".hgt", ".hdf", ".he5", ".grb", ".grb2", ".grib", ".grib2", ".zarr"),
}
SIDE_FILE_SUFFIXES = {
    *(".aux", ".xml", ".ovr", ".rrd", ".msk", ".prj", ".hdr", ".stx", ".clr", ".qml", ".cpg", ".dbf", ".shx"),
    *(".tfw", ".tifw", ".wld", ".pgw", ".jgw", ".rdc", ".ref", ".smp", ".gri", ".sgrd", ".mgrd", ".ige", ".rde"),
}
# GDAL would search a table for a grid of points.
TABLE_SUFFIXES = {".csv", ".tsv"}
# In an archive: folders, and what macOS adds.
NO_CONTENT = r"/$|__MACOSX"
PICTURE_DRIVERS = {"PNG", "JPEG", "GIF", "BMP", "WEBP", "PDF"}


def is_zarr(path: Path) -> bool:
    return path.suffix.lower() == ".zarr" or any((path / marker).exists() for marker in ("zarr.json", ".zgroup"))


def is_raster_name(name: str) -> bool:
    return PurePath(name).suffix.lower() in RASTER_SUFFIXES


def locations_of(path: Path) -> list[str]:
    """What to open for a file, a Zarr store or an Esri grid. Nothing, for any other folder."""
    if path.is_dir():
        header = next(path.glob("[hH][dD][rR].[aA][dD][fF]"), None)
        return [str(path)] if is_zarr(path) else [str(header)] if header else []
    if path.suffix.lower() == ".gz":
        return [f"/vsigzip/{path}"]
    if path.suffix.lower() == ".zip" and (members := _rasters_in_archive(path)):
        with zipfile.ZipFile(path) as archive:
            log_left_out(name for name in archive.namelist() if name not in members and not re.search(NO_CONTENT, name))
        return [f"/vsizip/{path}/{member}" for member in members]
    return [str(path)]


def rasters_among(paths: Iterable[Path]) -> list[str]:
    """The locations of the rasters among a folder's entries or a pattern's matches, in the order of their names."""
    visible = sorted(path for path in paths if not path.name.startswith("."))
    rasters = [path for path in visible if _is_surely_raster(path)]
    taken = {path.with_suffix("") for path in rasters}
    left_out = []
    # The largest first: beside a header, GDAL takes any file of that name for the cells.
    for path in sorted(set(visible) - set(rasters), key=_size, reverse=True):
        if path.is_file() and path.suffix.lower() in SIDE_FILE_SUFFIXES:
            continue
        if path.suffix.lower() == ".zip":
            _require_unpacked(path)
        elif _opens_as_raster(path, beside_raster=path.with_suffix("") in taken):
            rasters.append(path)
            taken.add(path.with_suffix(""))
            continue
        # ER Mapper keeps the cells in a file without a suffix. A recursive pattern matches folders as well.
        if not (path.is_file() and path in taken) and not any(path in raster.parents for raster in rasters):
            left_out.append(path.name + "/" * path.is_dir())
    if rasters:
        log_left_out(left_out)
    return [location for path in sorted(rasters) for location in locations_of(path)]


def log_left_out(names: Iterable[str]) -> None:
    if others := sorted(name for name in names if PurePath(name).suffix.lower() not in SIDE_FILE_SUFFIXES):
        logger.warning(
            "Left out of the predictors: %s. Only the rasters directly in a folder are read, so name any others.",
            listing(others),
        )


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _is_surely_raster(path: Path) -> bool:
    if path.is_dir():
        return bool(locations_of(path))
    if path.suffix.lower() == ".gz":
        return is_raster_name(path.stem) and not path.with_suffix("").exists()
    return is_raster_name(path.name)


def _opens_as_raster(path: Path, beside_raster: bool) -> bool:
    is_backup = is_raster_name(path.stem) or path.name.endswith("~") or path.suffix.lower() in {".bak", ".old"}
    if not path.is_file() or is_backup or path.suffix.lower() in TABLE_SUFFIXES:
        return False
    try:
        with open_header(str(path)) as raster:
            if raster.driver in PICTURE_DRIVERS:
                return not raster.transform.is_identity
            if raster.driver == "XYZ":
                return path.suffix.lower() == ".xyz"
            if raster.driver in {"EHdr", "ENVI", "GenBin"} and beside_raster:
                return False
            return bool(raster.count or raster.subdatasets)
    except OSError:
        return False


def _rasters_in_archive(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        names = {name for name in archive.namelist() if not re.search(NO_CONTENT, name)}
    # An Idrisi raster is told from reStructuredText by its header.
    idrisi = {name for name in names if name.endswith(".rst") and f"{name.removesuffix('.rst')}.rdc" in names}
    return sorted(idrisi.union(filter(is_raster_name, names)))


def _require_unpacked(archive: Path) -> None:
    """An archive beside the rasters may hold more predictors, or old ones, or maps."""
    members = [PurePath(member).name for member in _rasters_in_archive(archive)]
    if packed := [name for name in members if not (archive.parent / name).exists()]:
        raise ValueError(
            f"{archive.name} holds the rasters {listing(packed, 3)}, which would be left out. If they are predictors, "
            "unpack it there. If not, move it, or name the predictors with a pattern such as '*.tif'."
        )
