"""The whole job on the example landscape."""

import io
import logging
from argparse import Namespace
from typing import TYPE_CHECKING

import xarray as xr

import xsoilcnn as xs
from xsoilcnn._core.display import dask_progress_bar
from xsoilcnn.cli.output import TIFFS, Output

if TYPE_CHECKING:
    import geopandas as gpd

logger = logging.getLogger(__name__)

PICTURE = "map.png"


def run_demo(options: Namespace) -> None:
    """Run ``xsoilcnn demo``."""
    output = Output.open(options, PICTURE, TIFFS)
    logger.info("Fitting a model on a synthetic landscape, which takes up to a minute")
    cube, profiles = xs.example_landscape(size=160, n_profiles=800)
    model = cube.dsm.fit(profiles, "soc_stock", transform="log", units="t ha-1", progress=output.progress)
    output.show(model)
    with dask_progress_bar("Mapping", output.progress):
        maps = cube.dsm.predict(model).compute()
    output.export(maps)
    output.write(PICTURE, _picture(maps, profiles))
    output.finish()
    logger.info("See %s", output.folder / PICTURE)


def _picture(maps: xr.Dataset, profiles: "gpd.GeoDataFrame") -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.1), layout="constrained")
    median, width, index = figure.subplots(1, 3, sharey=True)
    panels = [
        (median, maps.ensemble_median, "YlOrBr", "Soil carbon stock, and the profiles", "t/ha"),
        (width, maps.pi90_upper - maps.pi90_lower, "Purples", "Width of the 90% interval", "t/ha"),
        (index, maps.di, "Greys", "Dissimilarity; red: outside the AOA", "DI"),
    ]
    for axes, band, colours, title, unit in panels:
        band.plot.imshow(ax=axes, cmap=colours, robust=True, cbar_kwargs={"label": unit, "shrink": 0.85})
        axes.set(title=title, xlabel="Longitude", ylabel="Latitude" if axes is median else "", aspect="equal")
        axes.locator_params(nbins=4)
    median.scatter(profiles.geometry.x, profiles.geometry.y, s=2, color="black", linewidths=0)
    index.contourf(maps.x, maps.y, maps.aoa, levels=[-0.5, 0.5], colors="tab:red", alpha=0.5)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
