"""The commands' arguments. An option has the name of the library's keyword, so that messages can be translated."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from xsoilcnn import __version__, list_models
from xsoilcnn.cli import commands
from xsoilcnn.cli.demo import run_demo
from xsoilcnn.samples.depth_columns import CM_PER_UNIT

EXAMPLES = """examples:
  xsoilcnn demo
  xsoilcnn map predictors/ profiles.csv --target soc --crs EPSG:4326 --transform log --out soc/
  xsoilcnn predict predictors/ soc/model --scheduler tcp://10.0.0.5:8786 --out s3://bucket/soc/
  xsoilcnn zones soilgrids/ --out zones/

exit status: 0 when done, 1 on an error, 2 for wrong arguments, 130 when interrupted"""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"xsoilcnn: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> ArgumentParser:
    """Build the parser of all commands. Each sets ``options.run`` to the function that carries it out."""
    top = _Parser(
        prog="xsoilcnn",
        description="Digital soil mapping: from covariate rasters and soil profiles to maps with intervals.",
        epilog=EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    choices = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[Namespace], None], summary: str, details: str, *groups: Any) -> None:
        parser = choices.add_parser(
            name, help=summary, description=f"{summary.capitalize()}. {details}", allow_abbrev=False
        )
        parser.set_defaults(run=run)
        for add_group in (*groups, _add_reporting):
            add_group(parser)

    writes = "It writes model/, and report.md with its picture"
    command(
        "map", commands.fit_and_map, "fit a model and map it", f"{writes}. Each band gets a GeoTIFF.",
        _add_predictors, _add_points, _add_output, _add_rasters, _add_training, _add_mapping, _add_computing,
    )  # fmt: skip
    command(
        "fit",
        commands.fit,
        "fit a model",
        f"{writes}.",
        _add_predictors,
        _add_points,
        _add_output,
        _add_rasters,
        _add_training,
        _add_computing,
    )
    command(
        "predict", commands.predict, "map a saved model",
        "It writes a GeoTIFF for each band or, if --out ends in .zarr, that store. If it is cut short, the same "
        "command makes only the missing tiles.",
        _add_predictors, _add_saved_model, _add_output, _add_rasters, _add_mapping, _add_computing,
    )  # fmt: skip
    command(
        "zones", commands.zones, "group cells or sites into soil zones",
        "It writes zones.zip, zones.png and report.txt, and GeoTIFFs for rasters or zones.csv for a table.",
        _add_zoning, _add_output, _add_rasters,
    )  # fmt: skip
    command("demo", run_demo, "fit and map a synthetic landscape", "It writes GeoTIFFs and map.png.", _add_demo_output)
    return top


def _add_predictors(parser: ArgumentParser) -> None:
    parser.add_argument(
        "predictors", nargs="+", metavar="PREDICTORS", help="folders, rasters, NetCDF files or Zarr stores"
    )


def _add_points(parser: ArgumentParser) -> None:
    parser.add_argument("points", metavar="POINTS", help="a GeoPackage, Shapefile, GeoJSON, Parquet, CSV or Excel file")
    add = parser.add_argument_group("points").add_argument
    add("--target", required=True, action="append", metavar="COLUMN", help="what to map; repeat it for several")
    add("--crs", help="that of the coordinates, such as EPSG:4326, if the file does not say")
    add("--x", metavar="COLUMN", help="the longitude or easting, if its name is not a usual one")
    add("--y", metavar="COLUMN", help="the latitude or northing")
    add("--transform", choices=["log", "log1p"], help="the scale to model a skewed target on")
    add("--units", help="the target's, which label the map")
    add("--target-min", type=float, metavar="VALUE", help="targets at or below it count as not measured")
    meaning = "a code for 'not measured', or False if a target that looks like one is real"
    add("--target-nodata", type=_parse_nodata, metavar="VALUE", help=meaning)
    add("--profile", metavar="COLUMN", help="ids whose rows stay in one fold")
    add("--depth", nargs=2, metavar=("TOP", "BOTTOM"), help="the columns of each row's layer, to map by depth")
    add("--depth-units", choices=list(CM_PER_UNIT), help="those of the depths (default: cm)")
    add("--pool-depths", action="store_true", help="model the rows of all depths as one target")
    add("--composition", action="append", metavar="COLUMN", help="a target that is a part of a whole; repeat it")
    add("--from-table", action="store_true", help="train on the columns named as the layers, and not on the rasters")
    add("--time", metavar="COLUMN", help="the dates, for predictors with time steps")
    add("--time-period", choices=["M", "Y"], help="match dates by month or year, and not by day")


def _add_saved_model(parser: ArgumentParser) -> None:
    parser.add_argument("saved", metavar="MODEL", help="a saved model, or the --out of `fit` or `map`")
    parser.add_argument(
        "--no-probe", dest="probe", action="store_false", help="map other data on purpose, as a scenario"
    )
    meaning = "when resuming, check only a few finished tiles against the predictors"
    parser.add_argument("--no-verify", dest="verify", action="store_false", help=meaning)


def _add_output(parser: ArgumentParser, default: str | None = None) -> None:
    meaning = "the folder or URL to write to" + (" (default: %(default)s)" if default else "")
    parser.add_argument("--out", required=default is None, default=default, metavar="DIR", help=meaning)
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results there")


def _add_demo_output(parser: ArgumentParser) -> None:
    _add_output(parser, "xsoilcnn-demo")


def _add_rasters(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rasters").add_argument
    add("--categorical", action="append", default=[], metavar="LAYER", help="holds class codes; repeat it for several")
    add("--continuous", action="append", default=[], metavar="LAYER", help="holds measurements, though it has a legend")
    meaning = "a value that means missing but is not declared, or False for none, in all layers or in one; repeat it"
    add(
        "--nodata",
        action="append",
        default=[],
        type=partial(_parse_named_number, read=_parse_nodata),
        metavar="[LAYER=]VALUE",
        help=meaning,
    )
    add("--exclude", action="append", default=[], metavar="LAYER", help="leave it out; repeat it for several")
    meaning = "a predictor with one value everywhere, such as a depth; repeat it for several"
    add("--constant", action="append", default=[], type=_parse_named_number, metavar="NAME=VALUE", help=meaning)
    add("--like", metavar="RASTER", help="resample all layers onto its grid")


def _add_training(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--model", choices=list_models(), default="auto", help="default: auto, a stack of three models and kriging")
    meaning = "the folds (default: knndm, which resemble the map of these predictors)"
    add("--resampling", choices=list(commands.DESIGNS), default="knndm", help=meaning)
    add("--tune-length", type=int, metavar="N", help="how many configurations to try (default: 1)")
    add("--n-seeds", type=int, metavar="N", help="seeds in each fold (default: 1 for auto, otherwise 3)")
    add("--seeds", type=int, metavar="N", help="seeds in the final ensemble (default: 3 for auto, otherwise 10)")
    add("--random-state", type=int, metavar="N", help="the first seed (default: 42)")


def _add_mapping(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("mapping").add_argument
    meaning = "one to write, such as pi95_upper; repeat it for several (default: median, mean, 90%% interval, AOA)"
    add("--band", dest="bands", action="append", metavar="NAME", help=meaning)
    add("--dates", nargs=2, metavar=("FIRST", "LAST"), help="map only these time steps, such as 2020-06-01 2020-06-30")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--extent", nargs=4, type=float, metavar=("W", "S", "E", "N"), help="map only this box, in the rasters' CRS"
    )
    add_exclusive("--within", dest="extent", metavar="FILE", help="map only these polygons")


def _add_computing(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("computing").add_argument
    add("--scheduler", metavar="ADDRESS", help="of a Dask cluster whose workers reach the predictors and --out")
    add("--device", help="cuda runs the networks on a GPU")


def _add_zoning(parser: ArgumentParser) -> None:
    parser.add_argument(
        "predictors", nargs="+", metavar="SOURCE", help="rasters of soil properties, or a table of sites"
    )
    add = parser.add_argument_group("zoning").add_argument
    repeated: dict[str, Any] = {"action": "append", "metavar": "NAME"}
    add("--variable", dest="variables", help="one to zone; repeat it for several (default: all)", **repeated)
    add("--depth", dest="depths", help="one to zone, such as 0_5cm; repeat it for several", **repeated)
    add("--log", help="a variable to zone on a log scale", **repeated)
    add("--order-by", help="the variable that numbers the zones, from its lowest", **repeated)
    add("--n-components", type=int, metavar="N", help="the number of zones (default: the best of 1 to 9, by BIC)")
    add("--pca", type=float, metavar="SHARE", help="zone the principal components that hold this share of the variance")
    add("--id", metavar="COLUMN", help="the sites' ids, in a table")


def _add_reporting(parser: ArgumentParser) -> None:
    parser.add_argument("--quiet", action="store_true", help="show only warnings and errors")
    parser.add_argument("--debug", action="store_true", help="show an error's traceback")


def _parse_nodata(text: str) -> float:
    try:
        return False if text.lower() == "false" else float(text)
    except ValueError:
        raise ArgumentTypeError(f"give a number or False, not {text!r}") from None


def _parse_named_number(text: str, read: Callable[[str], float] = float) -> tuple[str, float]:
    layer, _, value = text.rpartition("=")
    try:
        return layer, read(value)
    except (ValueError, ArgumentTypeError):
        raise ArgumentTypeError(f"give a number, or a name and a number as in dem=-9999, not {text!r}") from None
