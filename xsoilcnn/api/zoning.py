"""What users call to zone a table or a cube. These functions only forward to `xsoilcnn.zones`."""

from collections.abc import Iterable
from typing import Any

import xarray as xr

from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.samples.declarations import Names
from xsoilcnn.tables.files import TableSource
from xsoilcnn.zones.fitting import fit_zones
from xsoilcnn.zones.maps import map_fitted_cube, map_new_cube
from xsoilcnn.zones.result import SoilZones
from xsoilcnn.zones.settings import Direction, Nodata, Settings
from xsoilcnn.zones.storage import read_zones_file


def soil_zones(
    table: TableSource | xr.Dataset | xr.DataArray,
    *,
    id: str | None = None,
    variables: Names | None = None,
    depths: Names | None = None,
    n_components: int | Iterable[int] = range(1, 10),
    families: Names | None = None,
    convert_units: bool = True,
    nodata: Nodata = "auto",
    texture: bool = True,
    log: Names = (),
    scale: bool = True,
    pca: float | None = None,
    order_by: Names | None = None,
    direction: Direction = "high",
    threshold: float = 0.7,
    sample_size: int = 2000,
    random_state: int = 42,
) -> SoilZones:
    """Group sites into soil zones with a Gaussian mixture, whose size and covariances BIC chooses.

    Each site gets a probability for every zone, so sites on a boundary show as uncertain. One zone is a valid answer.
    A row with a gap stays in the result, unclassified.

    Parameters
    ----------
    table : pandas.DataFrame, path, xarray.Dataset or xarray.DataArray
        A table or its file, with a row per site and columns such as ``clay|0_5cm`` or ``zinc``. Or a cube, of which
        `sample_size` evenly spread cells are the sites.
    id : str, optional
        The column of site ids. By default ``env``, ``environmental_unit``, ``id``, ``site`` or ``site_id``, if any.
    variables : str or list of str, optional
        What to zone, such as ``["clay", "sand", "silt", "soc"]``. By default all ``property|depth`` columns; without
        any, all columns but ids and coordinates.
    depths : str or list of str, optional
        The depths to zone, such as ``["0_5cm", "30_60cm"]``. By default all.
    n_components : int or iterable of int, default 1 to 9
        The number, or numbers, of zones to try.
    families : str or list of str, optional
        The covariance families to try, as in `MixtureSearch`. By default all.
    convert_units : bool, default True
        Turn columns that hold SoilGrids' stored integers into conventional units. Converted ones are left alone.
    nodata : float, "auto" or None, default "auto"
        A value that means "missing". "auto" masks codes such as -9999 and implausible zeros, with a warning. None
        takes those as values.
    texture : bool, default True
        Replace clay, sand and silt at each depth by their two isometric log-ratios.
    log : str or list of str, default ()
        Variables to zone on a log scale, as suits contaminants.
    scale : bool, default True
        Give every feature a mean of 0 and a standard deviation of 1.
    pca : float, optional
        Zone the fewest principal components that hold this share of the variance, such as 0.95.
    order_by : str or list of str, optional
        Zones are numbered from 1 by the mean of these variables, standardised. They need not be zoned. By default
        zones are numbered by the mean of all features.
    direction : {"high", "low"}, default "high"
        With "high" the zone with the highest mean is last, and with "low" it is first.
    threshold : float, default 0.7
        A site whose largest posterior is below it is flagged as uncertain.
    sample_size : int, default 2000
        The number of a cube's cells to fit on. A table is used whole.
    random_state : int, default 42
        It places a cube's sample, and draws the rows that start the search when there are over 2,000.

    Returns
    -------
    SoilZones
        The sites' zones and the zones' profiles. It classifies new sites, and ``cube.dsm.zones`` maps it.

    Examples
    --------
    Fifty sites of each of two soils, in SoilGrids' stored units:

    >>> import numpy as np
    >>> import pandas as pd
    >>> import xsoilcnn as xs
    >>> rng = np.random.default_rng(0)
    >>> table = pd.DataFrame({
    ...     "soc|0_5cm": rng.normal([400, 150], 20, (50, 2)).round().ravel(),
    ...     "phh2o|0_5cm": rng.normal([50, 70], 2, (50, 2)).round().ravel(),
    ... })
    >>> zones = xs.soil_zones(table, order_by="soc")
    >>> zones.profiles.round()  # doctest: +NORMALIZE_WHITESPACE
          n_sites  soc|0_5cm  phh2o|0_5cm
    zone
    1          50       15.0          7.0
    2          50       40.0          5.0
    """
    settings = Settings.from_arguments(
        id=id,
        variables=variables,
        depths=depths,
        n_components=n_components,
        families=families,
        convert_units=convert_units,
        nodata=nodata,
        texture=texture,
        log=log,
        scale=scale,
        pca=pca,
        order_by=order_by,
        direction=direction,
        threshold=threshold,
        sample_size=sample_size,
        random_state=random_state,
    )
    return fit_zones(table, settings)


def zones(
    cube: xr.Dataset, fitted: SoilZones | None = None, *, convert_units: bool | None = None, **options: Any
) -> xr.Dataset:
    """Map soil zones, lazily.

    Parameters
    ----------
    fitted : SoilZones, optional
        A result of `soil_zones`, whose variables are matched to the cube's by name. Nothing is read until the map is
        computed. Without it, ``soil_zones(cube, **options)`` is fitted now, which reads the cube once. Of a
        predicted map that takes the estimate, and not its intervals or applicability.
    convert_units : bool, optional
        Whether the cube holds SoilGrids' stored numbers. By default its values decide.
    **options
        Keywords of `soil_zones`, if `fitted` is not given.

    Returns
    -------
    xarray.Dataset
        ``zone``, ``uncertainty``, and ``posterior`` along ``zone_number``. Cells that lack a variable are NaN. All
        three come from one task, so compute or write them together.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube = xs.example_landscape().cube
    >>> maps = cube.dsm.zones(variables=["elevation", "ndvi"], n_components=3, families="EEE")
    >>> maps.posterior.shape, maps.zone.flag_values
    ((3, 80, 80), [1, 2, 3])
    """
    if fitted is None:
        return map_fitted_cube(cube, soil_zones(cube, convert_units=convert_units is not False, **options))
    return map_new_cube(cube, fitted, convert_units, options)


def load_zones(path: Any, *, storage_options: StorageOptions = None) -> SoilZones:
    """Read the file that `SoilZones.save` wrote.

    No code is run from it.

    Parameters
    ----------
    path : str or path-like
        The file's path or URL.
    storage_options : dict, optional
        Passed to fsspec for a URL.

    Returns
    -------
    SoilZones
        The zones as they were saved.
    """
    return SoilZones(**read_zones_file(Location(path, storage_options)))
