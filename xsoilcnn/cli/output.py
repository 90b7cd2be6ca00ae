"""A command's `--out`, in which nothing is replaced unasked."""

import logging
import sys
from argparse import Namespace
from dataclasses import dataclass
from fnmatch import fnmatch

import pandas as pd
import xarray as xr

from xsoilcnn._checks import listing
from xsoilcnn._storage import Location

logger = logging.getLogger(__name__)

MODEL, REPORT, TIFFS, UNFINISHED = "model", "report.md", "*.tif", "unfinished.zarr"


@dataclass(frozen=True)
class Output:
    folder: Location
    quiet: bool

    @classmethod
    def claimed(cls, options: Namespace, *results: str) -> "Output":
        """Refuse now, and not after hours of work, if a pattern of `results` is taken or nothing can be written."""
        output = cls(Location(options.out), options.quiet)
        taken = [name for name in output.folder.names() if any(fnmatch(name.lower(), own) for own in results)]
        if taken and not options.overwrite:
            raise FileExistsError(
                f"{output.folder} already holds {listing(taken, 3)}. Choose another --out, or pass --overwrite."
            )
        try:
            output.write(".writable", b"")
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

    def discard(self, name: str) -> None:
        if name in self.folder.names():
            (self.folder / name).remove()

    def export(self, maps: xr.Dataset) -> None:
        paths = maps.dsm.to_cog(self.folder.place, overwrite=True, progress=self.progress)
        written = [path.rpartition("/")[2] for path in paths]
        logger.info("Wrote %s to %s", listing(written), self.folder)
        if others := [name for name in self.folder.names() if fnmatch(name, TIFFS) and name not in written]:
            logger.warning("%s also holds %s, which this command did not write.", self.folder, listing(others))

    def show(self, result: object) -> None:
        if not self.quiet:
            sys.stdout.write(f"{result}\n")


def as_csv(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gains an apostrophe, and a byte-order mark keeps its accents."""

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
