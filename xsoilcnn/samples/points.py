"""Soil observations and their coordinates."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS
from pyproj.exceptions import CRSError

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.geo.grid import transformer
from xsoilcnn.tables.cells import numeric_column
from xsoilcnn.tables.coordinates import find_text_geometry, read_angles
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.tables.names import coordinate_pairs, require_column, tidy_column_names
from xsoilcnn.tables.summaries import refuse_computed_summary


@dataclass(frozen=True)
class Points:
    """A table and the coordinates of its rows.

    Attributes
    ----------
    table : DataFrame
        The rows, without any geometry.
    x, y : ndarray of shape (n_rows,)
        Their coordinates in `crs`, NaN for a row that has none.
    columns : (str, str) or None
        The columns that x and y were read from; None if they came from a geometry.
    """

    table: pd.DataFrame
    x: np.ndarray
    y: np.ndarray
    crs: CRS
    columns: tuple[str, str] | None = None

    def to_crs(self, crs: CRS) -> "Points":
        """Return the same points in another CRS."""
        x, y = transformer(self.crs, crs).transform(self.x, self.y)
        return replace(self, x=x, y=y, crs=crs)

    @property
    def swapped(self) -> "Points":
        """The points with x and y exchanged."""
        return replace(self, x=self.y, y=self.x)


def read_points(
    source: TableSource,
    x: str | None,
    y: str | None,
    crs: Any,
    names: Iterable[str | None] = (),
    profile: str | None = None,
) -> Points:
    """Read a table of points.

    The coordinates come from the first of these that there is: the columns `x` and `y`, the geometry, columns with
    the usual names, or a column of WKT. Columns that match `names` or `profile` in another letter case are renamed
    to those spellings.
    """
    import geopandas as gpd

    table = tidy_column_names(read_table(source, [profile]), [*names, profile, x, y])
    if (x is None) != (y is None):
        raise ValueError("Give both x= and y=, or neither.")
    has_geometry = isinstance(table, gpd.GeoDataFrame) and table.active_geometry_name
    geometry = table.geometry if has_geometry else None
    if (table.dtypes == "geometry").any() or type(table) is not pd.DataFrame:
        table = pd.DataFrame(table.loc[:, table.dtypes != "geometry"])
    refuse_computed_summary(table)

    if x is not None and y is not None:
        return _from_columns(table, (x, y), crs)
    if geometry is not None:
        return _from_geometry(table, geometry, crs)
    if not coordinate_pairs(table.columns):
        geometry = find_text_geometry(table)
        if geometry is not None:
            return _from_geometry(table.drop(columns=geometry.name), geometry, crs)
    return _from_columns(table, _usual_coordinate_columns(table), crs)


def as_crs(crs: Any) -> CRS:
    """Convert a user's ``crs=`` argument to a CRS."""
    try:
        return CRS.from_user_input(crs)
    except CRSError:
        raise ValueError(f"{crs!r} is not a CRS. Give an EPSG code, such as crs='EPSG:4326', or WKT.") from None


def _from_columns(table: pd.DataFrame, columns: tuple[str, str], crs: Any) -> Points:
    x_name, y_name = columns
    if coordinate_pairs(columns) == [(y_name, x_name)]:
        warn_user(f"x={x_name!r} and y={y_name!r} look swapped, unless the columns are mislabelled: x runs east.")
    for name in columns:
        require_column(table, name, "coordinate column")
    crs = _required_crs(crs)
    if crs.is_geographic:
        x = read_angles(table, x_name, "x", y_name)
        y = read_angles(table, y_name, "y", x_name)
    else:
        x = numeric_column(table, x_name, "coordinate column")
        y = numeric_column(table, y_name, "coordinate column")
    return Points(table, x, y, crs, columns)


def _from_geometry(table: pd.DataFrame, geometry: Any, crs: Any) -> Points:
    x, y = _point_coordinates(geometry)
    return Points(table, x, y, _geometry_crs(geometry, crs))


def _point_coordinates(geometry: Any) -> tuple[np.ndarray, np.ndarray]:
    if (geometry.geom_type == "MultiPoint").any() and (geometry.count_geometries() <= 1).all():
        geometry = geometry.get_geometry(0)
    other_types = set(geometry.geom_type[~geometry.is_empty].dropna()) - {"Point"}
    if other_types:
        raise ValueError(
            f"The points include {join_names(sorted(other_types))} geometries. Give one point per row, for example "
            "their centroids from a GIS, or points.set_geometry(points.representative_point())."
        )
    return geometry.x.to_numpy(), geometry.y.to_numpy()


def _geometry_crs(geometry: Any, crs: Any) -> CRS:
    """Return the CRS of a geometry, which must agree with any `crs` that the user gave."""
    if not geometry.crs:
        return _required_crs(crs, " A Shapefile keeps it in a .prj file beside the .shp.")
    if crs is None:
        return as_crs(geometry.crs)
    stated = as_crs(crs)
    # GeoJSON that names no CRS counts as degrees, whatever it holds.
    is_mislabelled = geometry.crs.is_geographic and np.abs(geometry.total_bounds).min() > 360
    if is_mislabelled:
        return stated
    if not geometry.crs.equals(stated, ignore_axis_order=True):
        raise ValueError(
            f"The points carry the CRS {geometry.crs.name}, but crs= says {stated.name}. Leave crs= out "
            "or, if theirs is wrong, assign the right one in a GIS or with points.set_crs(..., allow_override=True)."
        )
    return as_crs(geometry.crs)


def _required_crs(crs: Any, hint: str = "") -> CRS:
    if crs is None:
        raise ValueError(
            f"The points have no CRS.{hint} Say which one their coordinates are in, "
            "for example crs='EPSG:4326' for longitude and latitude."
        )
    return as_crs(crs)


def _usual_coordinate_columns(table: pd.DataFrame) -> tuple[str, str]:
    pairs = coordinate_pairs(table.columns)
    if len(pairs) != 1:
        finding = f"several pairs of coordinates: {join_names(pairs)}" if pairs else "no x and y, or lon and lat"
        raise ValueError(
            f"The points have {finding}. Name the coordinates with x= and y=. "
            f"The columns are: {join_names(table.columns, 30)}."
        )
    return pairs[0]
