"""The whole job on the example landscape."""

from pathlib import Path
from typing import TYPE_CHECKING

import xarray as xr

from xsoilcnn._progress import following_dask
from xsoilcnn.example import example_landscape
from xsoilcnn.mapping.export import to_cog
from xsoilcnn.maps import predict
from xsoilcnn.training.catalogue import DEFAULT_BANDS
from xsoilcnn.workflow import fit

if TYPE_CHECKING:
    import geopandas as gpd

PICTURE = "map.png"


def run_demo(folder: Path, overwrite: bool) -> str:
    """Write a GeoTIFF per band and a picture into `folder`, and return a report."""
    names = [PICTURE, *(f"{band}.tif" for band in DEFAULT_BANDS)]
    if not overwrite and any((folder / name).exists() for name in names):
        raise FileExistsError(f"{folder} already holds results. Choose another with --out, or pass --overwrite.")
    folder.mkdir(parents=True, exist_ok=True)
    cube, profiles = example_landscape(size=160, n_profiles=800)
    model = fit(cube, profiles, "soc_stock", transform="log", units="t ha-1", progress=True)
    with following_dask("Mapping", True):
        maps = predict(cube, model).compute()
    to_cog(maps, folder, overwrite=True, progress=False)
    _draw(maps, profiles, folder / PICTURE)
    return f"{model}\n\nWrote {', '.join(names)} to {folder}\n"


def _draw(maps: xr.Dataset, profiles: "gpd.GeoDataFrame", path: Path) -> None:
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
    figure.savefig(path, dpi=100)
