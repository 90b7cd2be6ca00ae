"""A command's output folder, in which nothing is replaced without ``--overwrite``."""

import logging
import sys
from argparse import Namespace
from dataclasses import dataclass, field
from fnmatch import fnmatch
from urllib.parse import unquote

import pandas as pd
import xarray as xr

from xsoilcnn import Model, SoilZones
from xsoilcnn._core.checks import join_names
from xsoilcnn._core.formats import MODEL_ATTRIBUTE
from xsoilcnn._core.storage import Location
from xsoilcnn.applicability.assessment import MEASURES
from xsoilcnn.cube.rasters import open_header
from xsoilcnn.mapping.export import SIDE_FILES

logger = logging.getLogger(__name__)

MODEL = "model"
TIFFS = "*.tif"
UNFINISHED = "unfinished.zarr"
ZONES_TABLE = "zones.csv"


@dataclass(frozen=True)
class Output:
    """The folder ``--out``, and the names of the files that this command has written to it."""

    folder: Location
    quiet: bool
    written: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, options: Namespace, *patterns: str) -> "Output":
        """Check, before hours of work, that the folder can be written and that no file matches one of `patterns`."""
        output = cls(Location(options.out), options.quiet)
        taken = [name for name in output.folder.names() if any(fnmatch(name.lower(), pattern) for pattern in patterns)]
        if taken and not options.overwrite:
            raise FileExistsError(
                f"{output.folder} already holds {join_names(taken, 3)}. Choose another --out, or pass --overwrite."
            )
        try:
            (output.folder / ".writable").write(b"")
            (output.folder / ".writable").remove()
        except OSError as error:
            raise OSError(
                f"Cannot write into {output.folder} ({error.strerror or error}). Choose another --out."
            ) from None
        return output

    @property
    def progress(self) -> bool | None:
        return False if self.quiet else None

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).write(content)
        self.written.append(name)

    def save(self, name: str, result: Model | SoilZones) -> None:
        result.save((self.folder / name).place, overwrite=True)
        self.written.append(name)

    def export(self, maps: xr.Dataset) -> None:
        paths = maps.dsm.to_cog(self.folder.place, overwrite=True, progress=self.progress)
        self.written.extend(path.rpartition("/")[2] for path in paths)

    def remove_other_models_maps(self, fingerprint: str) -> None:
        """Remove the GeoTIFFs that an earlier model left, which would pass for bands of this one."""
        names = self.folder.names()
        for name in names:
            if fnmatch(name, TIFFS) and name not in self.written and self._is_stale(name, fingerprint):
                for file in {name, *(name + suffix for suffix in SIDE_FILES)} & set(names):
                    (self.folder / file).remove()
                logger.warning("Removed %s, which an earlier model had made.", name)

    def _is_stale(self, name: str, fingerprint: str) -> bool:
        try:
            with open_header((self.folder / name).place) as raster:
                tags = raster.tags()
                description = raster.descriptions[0] or ""
        except OSError:
            return False
        # A copy that the user renamed, or a map derived from one, has the tags too.
        if not f"{description} ".startswith(f"{unquote(name.removesuffix('.tif'))} "):
            return False
        if MODEL_ATTRIBUTE in tags:
            return tags[MODEL_ATTRIBUTE] != fingerprint
        # A band that does not name its model is older than one that was fitted just now.
        return MODEL in self.written and ("summable" in tags or tags.get("long_name") in MEASURES.values())

    def finish(self) -> None:
        """Tell what was written, and of any other maps in the folder."""
        logger.info("Wrote %s to %s", join_names(self.written), self.folder)
        results = (name for name in self.folder.names() if fnmatch(name, TIFFS) or name == ZONES_TABLE)
        others = [name for name in results if name not in self.written]
        if others:
            logger.warning("%s also holds %s, which this command did not write.", self.folder, join_names(others))

    def show(self, result: object) -> None:
        if not self.quiet:
            # A batch job's locale may be ASCII.
            sys.stdout.buffer.write(f"{result}\n".encode(sys.stdout.encoding, "replace"))
            sys.stdout.flush()


def require_out_apart_from_predictors(options: Namespace) -> None:
    """Refuse to write maps among the predictors, where the next fit would read them and so see its own target."""
    out = str(Location(options.out)).rstrip("/")
    folder = out.rpartition("/")[0] if out.endswith(".zarr") else out
    for path in options.predictors:
        source = str(Location(path)).rstrip("/")
        parent, _, name = source.rpartition("/")
        if source in {out, folder} or (parent == out and (fnmatch(name.lower(), TIFFS) or "*" in name)):
            raise ValueError(f"{folder} holds the predictors, and the maps would join them. Choose another --out.")


def as_csv(table: pd.DataFrame) -> bytes:
    """Write a table for spreadsheets.

    Text that one would run as a formula gains an apostrophe, and a byte-order mark makes it read accents right.
    """

    def as_text(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    return (
        table.astype(object)
        .map(as_text)
        .convert_dtypes()
        .rename(columns=as_text)
        .to_csv(index=False)
        .encode("utf-8-sig")
    )
