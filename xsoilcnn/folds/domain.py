"""The prediction domain: the places where a map will predict, as points to compare the samples with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from pyproj import CRS

from xsoilcnn._core.checks import require_choice
from xsoilcnn.cube.encoding import Encoding, with_limits
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import Predictor, find_complete
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.samples.dataset import Samples, require_predictors
from xsoilcnn.samples.patches import Windows
from xsoilcnn.samples.placement import require_on_earth, warn_if_swapped
from xsoilcnn.samples.points import Points, read_points
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE
from xsoilcnn.samples.table import read_predictors
from xsoilcnn.tables.files import read_shapes, read_table
from xsoilcnn.tables.names import tidy_column_names

if TYPE_CHECKING:
    import geopandas as gpd

SpaceName = Literal["geographic", "feature"]

# A lattice over a thin domain is refined until it would hold this many values, by at most this factor a step.
MAX_LATTICE_VALUES = 4_000_000
MAX_LATTICE_GROWTH = 30


@dataclass(frozen=True, eq=False)
class Embedding:
    """The samples and the domain's points in one space, where straight lines rank as true distances do.

    Attributes
    ----------
    samples, domain : ndarray of shape (n_samples, n_axes) and (n_points, n_axes)
        The embedded points.
    coordinates : ndarray of shape (n_samples, n_coordinates)
        The samples' x and y, or their features. kNNDM orders its clusters along their main direction.
    space : Space
        Converts the length of a straight line into a distance.
    """

    samples: np.ndarray
    domain: np.ndarray
    coordinates: np.ndarray
    space: Space

    def nearest_distance(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the distance from each of the embedded `points` to the nearest of the samples `rows`."""
        from scipy.spatial import KDTree

        tree = KDTree(self.samples[rows], balanced_tree=False, compact_nodes=False)
        straight_distances, _ = tree.query(points)
        return self.space.to_ground_distance(straight_distances)


def embed_samples_and_domain(samples: Samples, domain: Any, space: SpaceName, n_points: int) -> Embedding:
    """Place the samples and the domain in one space. A cube or polygons are covered with about `n_points` points."""
    require_choice("space", space, ["geographic", "feature"])
    if domain is None:
        raise ValueError(
            "The prediction domain is missing. Pass domain= with the cube that you will map, "
            "its polygons, or points on it."
        )
    crs = CRS.from_wkt(samples.recipe.crs)
    points = _read_domain(samples, domain, crs, n_points, needs_predictors=space == "feature").to_crs(crs)
    if space == "feature":
        sample_features, domain_features = _standardise_predictors(samples, points.table)
        return Embedding(sample_features, domain_features, sample_features, Space(None))

    is_placed = np.isfinite(points.x + points.y)
    x, y = points.x[is_placed], points.y[is_placed]
    if not is_placed.any() or (crs.is_geographic and np.abs(y).max() > 90):
        raise ValueError(f"The domain has no usable point in {crs.name}. Give it as a GeoDataFrame with its own CRS.")
    ground = Space(crs)
    return Embedding(
        samples=ground.embed(samples.x, samples.y),
        domain=ground.embed(x, y),
        coordinates=np.column_stack([samples.x, samples.y]),
        space=ground,
    )


def _read_domain(samples: Samples, domain: Any, crs: CRS, n_points: int, needs_predictors: bool) -> Points:
    """Convert any kind of domain into points. `crs` is the samples', which a domain without one is taken to share."""
    import geopandas as gpd

    predictors = samples.predictors if needs_predictors else ()
    if isinstance(domain, xr.DataArray):
        return _points_in_cube(samples, domain.to_dataset(name="mask"), n_points)
    if isinstance(domain, xr.Dataset):
        if RECIPE_ATTRIBUTE in domain.attrs:
            return _points_from_samples(Samples(domain), predictors)
        return _points_in_cube(samples, domain, n_points)

    domain = read_shapes(domain, crs, "domain's points or polygons")
    if isinstance(domain, gpd.GeoSeries):
        domain = gpd.GeoDataFrame(geometry=domain)
    elif isinstance(domain, np.ndarray) and domain.shape[1:] == (2,):
        domain = pd.DataFrame(domain, columns=["x", "y"])
    table = read_table(domain, what="domain points or polygons")

    names = [predictor.name for predictor in predictors]
    domain_crs = crs
    if isinstance(table, gpd.GeoDataFrame):
        domain_crs = table.crs or crs
        if table.geom_type.isin(["Polygon", "MultiPolygon"]).any():
            return _points_in_polygons(table, domain_crs, n_points)
    elif needs_predictors:
        # Distances between predictors need no coordinates, so the table may lack them.
        return Points(tidy_column_names(table, names), np.zeros(len(table)), np.zeros(len(table)), crs)
    points = read_points(table, None, None, domain_crs, names)
    _check_coordinates(points, samples, crs)
    return points


def _check_coordinates(points: Points, samples: Samples, crs: CRS) -> None:
    """Refuse domain points that cannot be in the samples' CRS, and warn if their x and y seem swapped."""
    require_on_earth(points)
    has_latitude_column = points.columns is not None and "lat" in points.columns[1].lower()
    if has_latitude_column and not crs.is_geographic and not (np.abs(points.y) > 90).any():
        raise ValueError(
            f"The domain has longitudes and latitudes, and the samples are in {crs.name}. "
            "Give it as a GeoDataFrame with its own CRS."
        )
    # The surroundings are the samples' box, widened by its own size on every side.
    low = np.min([samples.x, samples.y], axis=1)
    high = np.max([samples.x, samples.y], axis=1)
    west, south = 2 * low - high
    east, north = 2 * high - low
    warn_if_swapped(points, (west, south, east, north), crs, "the samples' surroundings")


def _points_from_samples(domain: Samples, predictors: Sequence[Predictor]) -> Points:
    """Return the points of other samples, with the values of `predictors` in their centre cells."""
    table = pd.DataFrame()
    if predictors:
        values = domain.patches(predictors, 1)[:, :, 0, 0]
        table = pd.DataFrame(values, columns=[predictor.name for predictor in predictors])
    return Points(table, domain.x, domain.y, CRS.from_wkt(domain.recipe.crs))


def _points_in_polygons(polygons: "gpd.GeoDataFrame", crs: CRS, n_points: int) -> Points:
    """Spread about `n_points` points over the polygons."""
    import shapely

    area = shapely.union_all(shapely.make_valid(polygons.geometry.to_numpy()))
    shapely.prepare(area)

    def nan_outside(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(shapely.contains_xy(area, x, y), 0, np.nan)[:, None]

    x, y, _ = _sample_on_lattice(area.bounds, crs, n_points, nan_outside)
    return Points(pd.DataFrame(), x, y, crs)


def _points_in_cube(samples: Samples, cube: xr.Dataset, n_points: int) -> Points:
    """Spread about `n_points` points over the cube's complete cells, and read its values there."""
    layers = Layers(cube)
    recipe = samples.recipe
    derived = [layer for layer in recipe.derived if set(layer.inputs) <= set(layers.available)]
    layers = layers.with_derived(derived, recipe.derived_inputs)
    names = [predictor.name for predictor in samples.predictors if predictor.name in layers.available]
    if not set(names) & set(layers.names):
        # The cube holds none of the predictors, so it is a mask.
        names = layers.names
    stack = layers.stack(names, layers.coords.chunks(layers.tile_shape(len(names))))

    def values_at(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        rows, columns, _ = layers.grid.locate(x, y)
        time_steps = np.random.default_rng(0).integers(len(stack), size=len(x))
        cells = np.column_stack([time_steps, rows, columns])
        return Windows(stack, cells, 1, False).to_dask()[:, :, 0, 0].compute()

    x, y, values = _sample_on_lattice(layers.grid.bounds, layers.grid.crs, n_points, values_at)
    return Points(pd.DataFrame(values, columns=names), x, y, layers.grid.crs)


def _sample_on_lattice(
    bounds: tuple[float, ...], crs: CRS, n_points: int, values_at: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the x, y and values of about `n_points` evenly spread points whose values are all finite.

    ``values_at(x, y)`` returns the shape (n_points, n_values). The lattice is refined until enough points are left.
    """
    n_nodes = n_points
    while True:
        x, y = _make_lattice(bounds, crs, n_nodes)
        values = values_at(x, y)
        is_inside = np.isfinite(values).all(axis=1)
        n_inside = is_inside.sum()
        max_nodes = MAX_LATTICE_VALUES // values.shape[1]
        if n_inside >= 0.9 * n_points or n_nodes >= max_nodes:
            break
        n_needed = math.ceil(n_nodes * n_points / max(n_inside, n_points / MAX_LATTICE_GROWTH))
        n_nodes = min(max_nodes, n_needed)
    if not n_inside:
        raise ValueError("The domain is empty, or too thin to sample. Give points on it instead.")
    return x[is_inside], y[is_inside], values[is_inside]


def _make_lattice(bounds: tuple[float, ...], crs: CRS, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y of about `n_nodes` points within `bounds`, each of which stands for the same area."""
    west, south, east, north = bounds
    if crs.is_geographic:
        # Rows of equal area are evenly spaced in the sine of latitude, which is scaled here to match longitudes.
        south, north = np.degrees(np.sin(np.radians(np.clip([south, north], -90, 90))))
    width = east - west
    height = north - south
    n_columns = max(1, min(n_nodes, round(math.sqrt(n_nodes * width / height))))
    n_rows = math.ceil(n_nodes / n_columns)
    column_x = west + (np.arange(n_columns) + 0.5) / n_columns * width
    row_y = south + (np.arange(n_rows) + 0.5) / n_rows * height
    if crs.is_geographic:
        row_y = np.degrees(np.arcsin(np.radians(row_y)))
    x, y = np.meshgrid(column_x, row_y)
    return x.ravel(), y.ravel()


def _standardise_predictors(samples: Samples, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictors of the samples and of the domain's `table`, both standardised by the samples.

    Classes stay 0 or 1, so that two different ones are √2 apart. The domain's incomplete rows are left out.
    """
    predictors = samples.predictors
    require_predictors(predictors, table.columns, "For space='feature', the domain (a cube or a table) lacks")
    # A column of floats already holds class codes, so its labels are not looked up.
    to_read = [
        replace(predictor, labels=None) if table[predictor.name].dtype.kind == "f" else predictor
        for predictor in predictors
    ]
    domain_values = read_predictors(table, to_read)[1].astype(np.float32)
    sample_values = samples.centres

    encoding = Encoding.fit(with_limits(predictors, sample_values), sample_values)
    sample_features = encoding.encode_table(sample_values).astype(np.float64)
    domain_features = encoding.unclipped().encode_table(domain_values).astype(np.float64)
    is_continuous = [channel.code is None for channel in encoding.channels]
    scale = np.where(is_continuous, sample_features.std(axis=0, ddof=1), 1)
    is_complete = find_complete(domain_values, predictors)
    return sample_features / scale, domain_features[is_complete] / scale
