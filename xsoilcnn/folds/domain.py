"""The places where a map will predict, as points to compare the samples with."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from pyproj import CRS

from xsoilcnn._core.checks import require_choice
from xsoilcnn.cube.encoding import Encoding, with_limits
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import find_complete
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.samples.dataset import Samples, require_predictors
from xsoilcnn.samples.patches import Windows
from xsoilcnn.samples.placement import require_on_earth, warn_if_swapped
from xsoilcnn.samples.points import Points, read_points
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE
from xsoilcnn.samples.table import read_predictors
from xsoilcnn.tables.files import read_shapes, read_table
from xsoilcnn.tables.names import named_columns

SpaceName = Literal["geographic", "feature"]

MAX_LATTICE = 4_000_000


@dataclass(frozen=True, eq=False)
class Layout:
    """Samples and prediction points in one space, where straight lines order as distances do.

    `axes` are the samples' coordinates as given, along whose main direction clusters are dealt.
    """

    samples: np.ndarray
    prediction: np.ndarray
    axes: np.ndarray
    space: Space

    def nearest(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The distance from each of `points` to the nearest of the samples `rows`."""
        from scipy.spatial import KDTree

        tree = KDTree(self.samples[rows], balanced_tree=False, compact_nodes=False)
        return self.space.distance(tree.query(points)[0])


def lay_out(samples: Samples, domain: Any, space: SpaceName, size: int) -> Layout:
    """Place `samples` and `domain`, of which about `size` points are taken unless it is points already."""
    require_choice("space", space, ["geographic", "feature"])
    if domain is None:
        raise ValueError(
            "The prediction domain is missing. Pass domain= with the cube that you will map, "
            "its polygons, or points on it."
        )
    crs = CRS.from_wkt(samples.recipe.crs)
    points = _prediction_points(samples, domain, crs, size, space == "feature").to_crs(crs)
    if space == "feature":
        own, theirs = _features(samples, points.table)
        return Layout(own, theirs, own, Space(None))
    ground, placed = Space(crs), np.isfinite(points.x + points.y)
    if not placed.any() or (crs.is_geographic and np.abs(points.y[placed]).max() > 90):
        raise ValueError(f"The domain has no usable point in {crs.name}. Give it as a GeoDataFrame with its own CRS.")
    prediction = ground.embed(points.x[placed], points.y[placed])
    return Layout(ground.embed(samples.x, samples.y), prediction, np.column_stack([samples.x, samples.y]), ground)


def _prediction_points(samples: Samples, domain: Any, crs: CRS, size: int, with_values: bool) -> Points:
    import geopandas as gpd
    import shapely

    if isinstance(domain, xr.Dataset) and RECIPE_ATTRIBUTE in domain.attrs:
        other = Samples(domain)
        values = other.patches(samples.predictors, 1)[:, :, 0, 0] if with_values else np.empty((len(other), 0))
        table = pd.DataFrame({p.name: column for p, column in zip(samples.predictors, values.T, strict=False)})
        return Points(table, other.x, other.y, CRS.from_wkt(other.recipe.crs))
    if isinstance(domain, xr.Dataset | xr.DataArray):
        return _sample_cube(samples, domain if isinstance(domain, xr.Dataset) else domain.to_dataset(name="mask"), size)
    domain = read_shapes(domain, crs, "domain's points or polygons")
    if isinstance(domain, gpd.GeoSeries):
        domain = gpd.GeoDataFrame(geometry=domain)
    elif isinstance(domain, np.ndarray) and domain.shape[1:] == (2,):
        domain = pd.DataFrame(domain, columns=["x", "y"])
    table = read_table(domain, what="domain points or polygons")
    names = [predictor.name for predictor in samples.predictors] if with_values else []
    own_crs = (table.crs if isinstance(table, gpd.GeoDataFrame) else None) or crs
    if isinstance(table, gpd.GeoDataFrame) and table.geom_type.isin(["Polygon", "MultiPolygon"]).any():
        area = shapely.union_all(shapely.make_valid(table.geometry.to_numpy()))
        shapely.prepare(area)
        x, y, _ = _lattice(
            area.bounds, own_crs, size, lambda x, y: np.where(shapely.contains_xy(area, x, y), 0, np.nan)[:, None]
        )
        return Points(pd.DataFrame(), x, y, own_crs)
    if with_values and not isinstance(table, gpd.GeoDataFrame):
        return Points(named_columns(table, names), np.zeros(len(table)), np.zeros(len(table)), crs)
    points = read_points(table, None, None, own_crs, names)
    require_on_earth(points)
    has_latitudes = points.columns is not None and "lat" in points.columns[1].lower()
    if has_latitudes and not crs.is_geographic and not (np.abs(points.y) > 90).any():
        raise ValueError(
            f"The domain has longitudes and latitudes, and the samples are in {crs.name}. "
            "Give it as a GeoDataFrame with its own CRS."
        )
    # The samples' box, widened by its own size on every side.
    low, high = np.min([samples.x, samples.y], axis=1), np.max([samples.x, samples.y], axis=1)
    warn_if_swapped(points, (*(2 * low - high), *(2 * high - low)), crs, "the samples' surroundings")
    return points


def _sample_cube(samples: Samples, cube: xr.Dataset, size: int) -> Points:
    layers = Layers(cube)
    names = [predictor.name for predictor in samples.predictors if predictor.name in layers.available]
    names = names if set(names) & set(layers.names) else layers.names
    stack = layers.stack(names, layers.frame.chunks(layers.tile(len(names))))

    def values_at(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        rows, columns, _ = layers.grid.locate(x, y)
        steps = np.random.default_rng(0).integers(len(stack), size=len(x))
        return Windows(stack, np.column_stack([steps, rows, columns]), 1, False).lazy()[:, :, 0, 0].compute()

    x, y, values = _lattice(layers.grid.bounds, layers.grid.crs, size, values_at)
    return Points(pd.DataFrame(values, columns=names), x, y, layers.grid.crs)


def _lattice(
    bounds: tuple[float, ...], crs: CRS, size: int, values_at: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """About `size` evenly spread points whose (point, value) `values_at` are all finite, with those values."""
    west, south, east, north = bounds
    if crs.is_geographic:
        # Even in the sine of latitude, so that each point stands for the same area.
        south, north = np.degrees(np.sin(np.radians(np.clip([south, north], -90, 90))))
    count = size
    while True:
        across = max(1, min(count, round(math.sqrt(count * (east - west) / (north - south)))))
        shares = [(np.arange(n) + 0.5) / n for n in (across, math.ceil(count / across))]
        x, y = map(np.ravel, np.meshgrid(west + shares[0] * (east - west), south + shares[1] * (north - south)))
        y = np.degrees(np.arcsin(np.radians(y))) if crs.is_geographic else y
        values = values_at(x, y)
        found = np.isfinite(values).all(axis=1)
        if found.sum() >= 0.9 * size or count >= MAX_LATTICE // values.shape[1]:
            break
        count = min(MAX_LATTICE // values.shape[1], math.ceil(count * size / max(found.sum(), size / 30)))
    if not found.any():
        raise ValueError("The domain is empty, or too thin to sample. Give points on it instead.")
    return x[found], y[found], values[found]


def _features(samples: Samples, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Predictors standardised by the samples. Classes stay 0 or 1, so two different ones are √2 apart."""
    predictors = samples.predictors
    require_predictors(predictors, table.columns, "For space='feature', the domain (a cube or a table) lacks")
    coded = [replace(p, labels=None) if table[p.name].dtype.kind == "f" else p for p in predictors]
    raw, centres = read_predictors(table, coded)[1].astype(np.float32), samples.centres
    encoding = Encoding.fit(with_limits(predictors, centres), centres)
    own = encoding.encode_table(centres).astype(np.float64)
    theirs = encoding.unclipped().encode_table(raw).astype(np.float64)
    scale = np.where([channel.code is None for channel in encoding.channels], own.std(axis=0, ddof=1), 1)
    return own / scale, theirs[find_complete(raw, predictors)] / scale
