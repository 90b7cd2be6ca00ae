"""A small synthetic landscape, and a run fitted on it."""

from functools import cache, partial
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

# The north-west corner of the landscape, and the side of a cell, in degrees.
WEST = -49.7
NORTH = -20.0
CELL_DEGREES = 0.0025

# The codes of the geology layer, where granite is 1.
BASALT = 2
SANDSTONE = 3

LAYER_ATTRS = {
    "elevation": {"units": "m"},
    "temperature": {"units": "degC"},
    "precipitation": {"units": "mm"},
    "ndvi": {"units": "1"},
    "clay": {"units": "%"},
    "geology": {TYPE_ATTRIBUTE: "categorical", "comment": "1 granite, 2 basalt, 3 sandstone"},
}


class Landscape(NamedTuple):
    """A cube of predictors, and the soil profiles that lie on it."""

    cube: xr.Dataset
    profiles: "gpd.GeoDataFrame"


def example_landscape(size: int = 80, n_profiles: int = 400, *, random_state: int = 42) -> Landscape:
    """Generate a cube of six predictors, and soil profiles with a carbon stock.

    The stock follows vegetation, clay, temperature, geology and topographic position, which only a
    cell's neighbours reveal. Half the profiles lie in clusters, as surveys do. None lies on the
    highest ground, so the summits are outside the area of applicability.

    Parameters
    ----------
    size : int, default 80
        The side of the cube, in cells of 0.0025°. It is at least 16.
    n_profiles : int, default 400
        The number of profiles.
    random_state : int, default 42
        The seed of the landscape and of the profiles.

    Returns
    -------
    cube : xarray.Dataset
        The predictors, in longitude and latitude. ``geology`` is categorical.
    profiles : geopandas.GeoDataFrame
        The points, each with a ``profile_id`` and its ``soc_stock`` in t/ha.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> list(cube), len(profiles)
    (['elevation', 'temperature', 'precipitation', 'ndvi', 'clay', 'geology'], 400)
    """
    as_integer("size", size, 16)
    as_integer("n_profiles", n_profiles)
    rng = np.random.default_rng(random_state)
    layers = _draw_layers(rng, size)
    log_stock = _draw_log_stock(rng, layers)
    rows, columns = _draw_profile_cells(rng, layers["elevation"], n_profiles)
    profiles = _draw_profiles(rng, log_stock, rows, columns)
    return Landscape(_as_cube(layers, size), profiles)


@cache
def example_run() -> Run:
    """Cross-validate one small CNN on `example_landscape`, once in each process.

    Returns
    -------
    Run
        The run, whose ``finalize`` gives a model. Every call returns the same object.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> list(xs.example_run().configs)
    ['cfg_001']
    """
    cube, profiles = example_landscape()
    samples = prepare(cube, profiles, "soc_stock", windows=(1, 7), transform="log", units="t ha-1")
    return train(samples, CNN(conv_channels=(16,), embedding_dim=32), resampling=SpatialCV(k=3), n_seeds=1)


def _draw_layers(rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
    """Draw the six predictors, each of shape (size, size)."""
    noise = partial(_smooth_noise, rng, size)
    # The ground rises to the east.
    elevation = 650 + 150 * np.arange(size) / size + 110 * noise(9) + 35 * noise(2)
    temperature = 25.5 - 0.0065 * elevation + 0.3 * noise(6)
    precipitation = 900 + 0.6 * elevation + 50 * noise(8)
    ndvi = 0.55 + 0.0008 * (precipitation - 1350) + 0.08 * noise(2.5)

    # Each cell has the rock of the nearest outcrop, and the outcrops take the three rocks in turn.
    outcrops = rng.uniform(0, size, (12, 2))
    nearest_outcrop = np.linalg.norm(_offsets_from(outcrops, size), axis=-1).argmin(axis=-1)
    geology = nearest_outcrop % 3 + 1
    clay = np.choose(geology - 1, [30, 48, 16]) + 6 * noise(3)
    return {
        "elevation": elevation,
        "temperature": temperature,
        "precipitation": precipitation,
        "ndvi": ndvi.clip(0.05, 0.95),
        "clay": clay.clip(2, 90),
        "geology": geology,
    }


def _draw_log_stock(rng: np.random.Generator, layers: dict[str, np.ndarray]) -> np.ndarray:
    """Draw the logarithm of each cell's true stock, with a part that no predictor explains."""
    from scipy.ndimage import uniform_filter

    elevation = layers["elevation"]
    geology = layers["geology"]
    topographic_position = elevation - uniform_filter(elevation, 7)
    log_stock = 2.6 + 1.5 * layers["ndvi"] + 0.012 * layers["clay"]
    log_stock -= 0.03 * (layers["temperature"] - 20)
    log_stock -= 0.009 * topographic_position
    rock_effect = 0.25 * (geology == BASALT) - 0.15 * (geology == SANDSTONE)
    log_stock += rock_effect + 0.08 * _smooth_noise(rng, len(elevation), 5)
    return log_stock


def _draw_profile_cells(
    rng: np.random.Generator, elevation: np.ndarray, n_profiles: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the row and column of each profile: half of them around eight surveys, and none on the summits."""
    size = len(elevation)
    is_reachable = elevation < np.quantile(elevation, 0.92)
    reachable_cells = np.argwhere(is_reachable)
    surveys = reachable_cells[rng.integers(len(reachable_cells), size=8)]
    squared_distances = (_offsets_from(surveys, size) ** 2).sum(axis=-1)
    # Each survey spreads its profiles as a Gaussian with a standard deviation of three cells.
    clustered = np.exp(-squared_distances / (2 * 3**2)).sum(axis=-1)
    density = is_reachable * (clustered / clustered.mean() + 1)
    cell_numbers = rng.choice(size**2, n_profiles, p=density.ravel() / density.sum())
    return np.divmod(cell_numbers, size)


def _draw_profiles(
    rng: np.random.Generator, log_stock: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> "gpd.GeoDataFrame":
    """Place a profile somewhere in each of the cells, and measure its stock with an error."""
    import geopandas as gpd

    n_profiles = len(rows)
    column_offsets, row_offsets = rng.uniform(0.05, 0.95, (2, n_profiles))
    longitude = WEST + (columns + column_offsets) * CELL_DEGREES
    latitude = NORTH - (rows + row_offsets) * CELL_DEGREES
    stock = np.exp(log_stock[rows, columns] + rng.normal(0, 0.15, n_profiles))
    table = {
        "profile_id": [f"P{number:04d}" for number in range(1, n_profiles + 1)],
        "soc_stock": stock.round(1),
    }
    return gpd.GeoDataFrame(table, geometry=gpd.points_from_xy(longitude, latitude), crs="EPSG:4326")


def _as_cube(layers: dict[str, np.ndarray], size: int) -> xr.Dataset:
    """Put the layers on the landscape's grid, as float32."""
    centres = (np.arange(size) + 0.5) * CELL_DEGREES
    empty_cube = xr.Dataset(coords={"y": NORTH - centres, "x": WEST + centres}, attrs={"crs": "EPSG:4326"})
    coords = GridCoords.from_xarray(empty_cube)
    variables = {
        name: xr.Variable(coords.dims, values.astype(np.float32), LAYER_ATTRS[name]) for name, values in layers.items()
    }
    return coords.dataset(variables)


def _smooth_noise(rng: np.random.Generator, size: int, smoothness: float) -> np.ndarray:
    """Draw a field with mean 0 and standard deviation 1, which is smooth over about `smoothness` cells."""
    from scipy.ndimage import gaussian_filter

    values = gaussian_filter(rng.normal(size=(size, size)), smoothness)
    return (values - values.mean()) / values.std()


def _offsets_from(points: np.ndarray, size: int) -> np.ndarray:
    """Return each cell's offset in rows and columns from each point, of shape (size, size, n_points, 2)."""
    cells = np.moveaxis(np.indices((size, size)), 0, -1)
    return cells[:, :, None] - points
