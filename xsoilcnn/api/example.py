"""A small synthetic landscape, and a run fitted on it."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn.api.run import Run, train
from xsoilcnn.cube.predictors import TYPE_ATTRIBUTE
from xsoilcnn.folds.designs import SpatialCV
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.learners.cnn import CNN
from xsoilcnn.samples.prepare import prepare

if TYPE_CHECKING:
    import geopandas as gpd

WEST, NORTH, CELL = -49.7, -20.0, 0.0025
BASALT, SANDSTONE = 2, 3


class Landscape(NamedTuple):
    cube: xr.Dataset
    profiles: "gpd.GeoDataFrame"


def example_landscape(size: int = 80, n_profiles: int = 400, *, random_state: int = 42) -> Landscape:
    """Generate a cube of six predictors, and soil profiles with a carbon stock, ``soc_stock``, in t/ha.

    The stock follows vegetation, clay, temperature, geology and topographic position, which only a
    cell's neighbours reveal. Half the profiles lie in clusters, as surveys do. None lies on the
    highest ground, so the summits are outside the area of applicability.

    Parameters
    ----------
    size
        The side of the cube, in cells of 0.0025°.

    Examples
    --------
    >>> cube, profiles = example_landscape()
    >>> list(cube), len(profiles)
    (['elevation', 'temperature', 'precipitation', 'ndvi', 'clay', 'geology'], 400)
    """
    import geopandas as gpd
    from scipy.ndimage import gaussian_filter, uniform_filter

    as_integer("size", size, 16)
    as_integer("n_profiles", n_profiles)
    rng = np.random.default_rng(random_state)
    cells = np.moveaxis(np.indices((size, size)), 0, -1)

    def field(smoothness: float) -> np.ndarray:
        values = gaussian_filter(rng.normal(size=(size, size)), smoothness)
        return (values - values.mean()) / values.std()

    elevation = 650 + 150 * cells[..., 1] / size + 110 * field(9) + 35 * field(2)
    temperature = 25.5 - 0.0065 * elevation + 0.3 * field(6)
    precipitation = 900 + 0.6 * elevation + 50 * field(8)
    ndvi = (0.55 + 0.0008 * (precipitation - 1350) + 0.08 * field(2.5)).clip(0.05, 0.95)
    outcrops = rng.uniform(0, size, (12, 2))
    geology = np.linalg.norm(cells[:, :, None] - outcrops, axis=-1).argmin(axis=-1) % 3 + 1
    clay = (np.choose(geology - 1, [30, 48, 16]) + 6 * field(3)).clip(2, 90)
    position = elevation - uniform_filter(elevation, 7)
    log_stock = 2.6 + 1.5 * ndvi + 0.012 * clay - 0.03 * (temperature - 20) - 0.009 * position
    log_stock += 0.25 * (geology == BASALT) - 0.15 * (geology == SANDSTONE) + 0.08 * field(5)

    reachable = elevation < np.quantile(elevation, 0.92)
    surveys = cells[reachable][rng.integers(reachable.sum(), size=8)]
    near_survey = np.exp(-((cells[:, :, None] - surveys) ** 2).sum(axis=-1) / (2 * 3**2)).sum(axis=-1)
    density = reachable * (near_survey / near_survey.mean() + 1)
    rows, columns = np.divmod(rng.choice(size**2, n_profiles, p=density.ravel() / density.sum()), size)
    within_cell = rng.uniform(0.05, 0.95, (2, n_profiles))
    profiles = gpd.GeoDataFrame(
        {
            "profile_id": [f"P{number:04d}" for number in range(1, n_profiles + 1)],
            "soc_stock": np.exp(log_stock[rows, columns] + rng.normal(0, 0.15, n_profiles)).round(1),
        },
        geometry=gpd.points_from_xy(WEST + (columns + within_cell[0]) * CELL, NORTH - (rows + within_cell[1]) * CELL),
        crs="EPSG:4326",
    )

    layers = {
        "elevation": (elevation, {"units": "m"}),
        "temperature": (temperature, {"units": "degC"}),
        "precipitation": (precipitation, {"units": "mm"}),
        "ndvi": (ndvi, {"units": "1"}),
        "clay": (clay, {"units": "%"}),
        "geology": (geology, {TYPE_ATTRIBUTE: "categorical", "comment": "1 granite, 2 basalt, 3 sandstone"}),
    }
    centres = (np.arange(size) + 0.5) * CELL
    frame = GridCoords.of(xr.Dataset(coords={"y": NORTH - centres, "x": WEST + centres}, attrs={"crs": "EPSG:4326"}))
    variables = {name: xr.Variable(frame.dims, np.float32(values), attrs) for name, (values, attrs) in layers.items()}
    return Landscape(frame.dataset(variables), profiles)


@cache
def example_run() -> Run:
    """Cross-validate one small CNN on `example_landscape`, once per process.

    Examples
    --------
    >>> list(example_run().configs)
    ['cfg_001']
    """
    cube, profiles = example_landscape()
    samples = prepare(cube, profiles, "soc_stock", windows=(1, 7), transform="log", units="t ha-1")
    return train(samples, CNN(conv_channels=(16,), embedding_dim=32), resampling=SpatialCV(k=3), n_seeds=1)
