"""The ``xsoilcnn`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from xsoilcnn import __version__
from xsoilcnn.demo import run_demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xsoilcnn", description="Digital soil mapping with xarray and Dask.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "fit and map a synthetic landscape, and write GeoTIFFs and a picture"
    demo = commands.add_parser("demo", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    demo.add_argument("--out", type=Path, default=Path("xsoilcnn-demo"), help="output folder (default: %(default)s)")
    demo.add_argument("--overwrite", action="store_true", help="replace an earlier demo's files")
    options = parser.parse_args(arguments)
    try:
        sys.stdout.write(run_demo(options.out, options.overwrite))
    except OSError as error:
        sys.stderr.write(f"xsoilcnn: {error}\n")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
