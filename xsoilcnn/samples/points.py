"""Soil observations and their places."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS
from pyproj.exceptions import CRSError

from xsoilcnn._core.checks import join_names
from xsoilcnn.geo.grid import transformer
from xsoilcnn.tables.cells import numeric_column
from xsoilcnn.tables.coordinates import find_text_geometry, read_angles
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.tables.names import coordinate_pairs, named_columns, require_column
from xsoilcnn.tables.summaries import refuse_computed_summary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Points:
    """A table without geometry, and each row's place. A row without one has NaN. `columns` held x and y, if any did."""

    table: pd.DataFrame
    x: np.ndarray
    y: np.ndarray
    crs: CRS
    columns: tuple[str, str] | None = None

    def to_crs(self, crs: CRS) -> "Points":
        x, y = transformer(self.crs, crs).transform(self.x, self.y)
        return replace(self, x=x, y=y, crs=crs)

    @property
    def swapped(self) -> "Points":
        return replace(self, x=self.y, y=self.x)


def read_points(
    source: TableSource,
    x: str | None,
    y: str | None,
    crs: Any,
    names: Iterable[str | None] = (),
    profile: str | None = None,
) -> Points:
    """Take the places from the columns `x` and `y` if given, else the geometry, the usual columns, or one of WKT.

    The columns that `names` and `profile` stand for take those spellings.
    """
    import geopandas as gpd

    table = named_columns(read_table(source, [profile]), [*names, profile, x, y])
    if (x is None) != (y is None):
        raise ValueError("Give both x= and y=, or neither.")
    geometry = table.geometry if isinstance(table, gpd.GeoDataFrame) and table.active_geometry_name else None
    if (table.dtypes == "geometry").any() or type(table) is not pd.DataFrame:
        table = pd.DataFrame(table.loc[:, table.dtypes != "geometry"])
    refuse_computed_summary(table)
    if geometry is None and x is None and not coordinate_pairs(table.columns):
        geometry = find_text_geometry(table)
        table = table if geometry is None else table.drop(columns=geometry.name)

    if geometry is not None and x is None:
        east, north = _point_coordinates(geometry)
        return Points(table, east, north, _geometry_crs(geometry, crs))
    columns = (x, y) if x is not None and y is not None else _coordinate_columns(table)
    if coordinate_pairs(columns) == [columns[::-1]]:
        logger.warning("x=%r and y=%r look swapped, unless the columns are mislabelled: x runs east.", *columns)
    for name in columns:
        require_column(table, name, "coordinate column")
    if _stated_crs(crs).is_geographic:
        east = read_angles(table, columns[0], "x", columns[1])
        north = read_angles(table, columns[1], "y", columns[0])
    else:
        east, north = (numeric_column(table, name, "coordinate column") for name in columns)
    return Points(table, east, north, _stated_crs(crs), columns)


def as_crs(crs: Any) -> CRS:
    try:
        return CRS.from_user_input(crs)
    except CRSError:
        raise ValueError(f"{crs!r} is not a CRS. Give an EPSG code, such as crs='EPSG:4326', or WKT.") from None


def _point_coordinates(geometry: Any) -> tuple[np.ndarray, np.ndarray]:
    if (geometry.geom_type == "MultiPoint").any() and (geometry.count_geometries() <= 1).all():
        geometry = geometry.get_geometry(0)
    if others := set(geometry.geom_type[~geometry.is_empty].dropna()) - {"Point"}:
        raise ValueError(
            f"The points include {join_names(sorted(others))} geometries. Give one point per row, for example their "
            "centroids from a GIS, or points.set_geometry(points.representative_point())."
        )
    return geometry.x.to_numpy(), geometry.y.to_numpy()


def _geometry_crs(geometry: Any, crs: Any) -> CRS:
    # GeoJSON that names no CRS counts as degrees, whatever it holds.
    mislabelled = geometry.crs and geometry.crs.is_geographic and np.abs(geometry.total_bounds).min() > 360
    if not geometry.crs or (mislabelled and crs is not None):
        return _stated_crs(crs, " A Shapefile keeps it in a .prj file beside the .shp.")
    if crs is not None and not geometry.crs.equals(as_crs(crs), ignore_axis_order=True):
        raise ValueError(
            f"The points carry the CRS {geometry.crs.name}, but crs= says {as_crs(crs).name}. Leave crs= out "
            "or, if theirs is wrong, assign the right one in a GIS or with points.set_crs(..., allow_override=True)."
        )
    return as_crs(geometry.crs)


def _stated_crs(crs: Any, hint: str = "") -> CRS:
    if crs is None:
        raise ValueError(
            f"The points have no CRS.{hint} Say which one their coordinates are in, "
            "for example crs='EPSG:4326' for longitude and latitude."
        )
    return as_crs(crs)


def _coordinate_columns(table: pd.DataFrame) -> tuple[str, str]:
    pairs = coordinate_pairs(table.columns)
    if len(pairs) != 1:
        found = f"several pairs of coordinates: {join_names(pairs)}" if pairs else "no x and y, or lon and lat"
        raise ValueError(
            f"The points have {found}. Name the coordinates with x= and y=. "
            f"The columns are: {join_names(table.columns, 30)}."
        )
    return pairs[0]
