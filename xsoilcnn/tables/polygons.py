"""Shapes that a user gives as an extent, as regions or as a domain."""

import os
from typing import Any

import pandas as pd
from pyproj import CRS

from xsoilcnn.tables.coordinates import find_text_geometry
from xsoilcnn.tables.files import read_table
from xsoilcnn.tables.names import coordinate_pairs


def read_shapes(source: Any, crs: CRS, what: str) -> Any:
    """Read a file, and take bare shapely geometries to be in `crs`. Geometries that come in a table need their own.

    Anything that holds no geometry is returned as it is.
    """
    import geopandas as gpd
    import shapely

    if isinstance(source, str | os.PathLike):
        source = read_table(source, what=what)
    if type(source) is pd.DataFrame and not coordinate_pairs(source.columns):
        if (geometry := find_text_geometry(source)) is not None:
            source = gpd.GeoDataFrame(source.drop(columns=geometry.name), geometry=geometry)
    elif isinstance(source, shapely.Geometry | list | tuple) and shapely.is_geometry(source).all():
        return gpd.GeoSeries(source, crs=crs)
    if isinstance(source, gpd.GeoDataFrame | gpd.GeoSeries) and len(source) and source.crs is None:
        raise ValueError(
            f"The {what} have no CRS. A Shapefile keeps it in a .prj file beside the .shp. Say which one they are in, "
            "in a GIS or with .set_crs('EPSG:...')."
        )
    return source
