"""What users call to zone a table or a cube."""

from collections.abc import Iterable
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.samples.declarations import Names
from xsoilcnn.tables.files import TableSource
from xsoilcnn.zones import storage as files
from xsoilcnn.zones.cubes import map_zones
from xsoilcnn.zones.fitting import fit_cube, fit_table
from xsoilcnn.zones.result import SoilZones
from xsoilcnn.zones.settings import Direction, Nodata, Settings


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
    table
        A DataFrame or a file, with a row per site and columns such as ``clay|0_5cm`` or ``zinc``. Or a cube, of
        which `sample_size` evenly spread cells are the sites.
    id
        The column of site ids. By default ``env``, ``environmental_unit``, ``id``, ``site`` or ``site_id``, if any.
    variables, depths
        What to zone, such as ``["clay", "sand", "silt", "soc"]`` at ``["0_5cm", "30_60cm"]``. By default all
        ``property|depth`` columns; without any, all columns but ids and coordinates.
    n_components, families
        The numbers of zones and the covariance families to try, as in `MixtureSearch`.
    convert_units
        Turn columns that hold SoilGrids' stored integers into conventional units. Converted ones are left alone.
    nodata
        A value that means "missing". "auto" masks codes such as -9999 and implausible zeros, with a warning.
    texture
        Replace clay, sand and silt at each depth by their two isometric log-ratios.
    log
        Variables to zone on a log scale, as suits contaminants.
    scale
        Give every feature a mean of 0 and a standard deviation of 1.
    pca
        Zone the fewest principal components that hold this share of the variance, such as 0.95.
    order_by, direction
        Zones are numbered from 1 by the mean of these standardised variables, or of all features. With "high" the
        highest zone is last, and with "low" it is first.
    threshold
        A site whose largest posterior is below it is flagged as uncertain.
    random_state
        It places a cube's sample, and draws the rows that start the search when there are over 2,000.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> table = pd.DataFrame({
    ...     "soc|0_5cm": rng.normal([400, 150], 20, (50, 2)).round().ravel(),
    ...     "phh2o|0_5cm": rng.normal([50, 70], 2, (50, 2)).round().ravel(),
    ... })
    >>> soil_zones(table, order_by="soc").profiles.round()  # doctest: +NORMALIZE_WHITESPACE
          n_sites  soc|0_5cm  phh2o|0_5cm
    zone
    1          50       15.0          7.0
    2          50       40.0          5.0
    """
    settings = Settings.of(**{name: value for name, value in locals().items() if name != "table"})
    table = table.to_dataset(name=table.name or "value") if isinstance(table, xr.DataArray) else table
    return fit_cube(table, settings) if isinstance(table, xr.Dataset) else fit_table(table, settings)


def zones(
    cube: xr.Dataset, fitted: SoilZones | None = None, *, convert_units: bool | None = None, **options: Any
) -> xr.Dataset:
    """Map soil zones, lazily: ``zone``, ``uncertainty``, and ``posterior`` along ``zone_number``.

    All three come from one task, so compute or write them together. Cells that lack a variable are NaN.

    Parameters
    ----------
    fitted
        A result of `soil_zones`, whose variables are matched to the cube's by name. Nothing is read until the map is
        computed. Without it, ``soil_zones(cube, **options)`` is fitted now, which reads the cube once. Of a
        predicted map that takes the estimate, and not its intervals or applicability.
    convert_units
        Whether the cube holds SoilGrids' stored numbers. By default its values decide.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> maps = xs.example_landscape().cube.dsm.zones(variables=["elevation", "ndvi"], n_components=3, families="EEE")
    >>> maps.posterior.shape, maps.zone.flag_values
    ((3, 80, 80), [1, 2, 3])
    """
    if fitted is None:
        fitted = soil_zones(cube, convert_units=convert_units is not False, **options)
        convert_units = bool(fitted.classifier.units.converted)
    elif not isinstance(fitted, SoilZones):
        raise TypeError(
            f"fitted must come from soil_zones or load_zones, not be a {type(fitted).__name__}. To choose layers, "
            "pass variables=."
        )
    elif options:
        raise ValueError(
            f"{join_names(options)} would need a new fit. Pass them to soil_zones, or leave out the zones."
        )
    return map_zones(cube, fitted.classifier, fitted._conversion(convert_units))


def load_zones(path: Any, *, storage_options: StorageOptions = None) -> SoilZones:
    """Read the file that ``zones.save`` wrote. No code is run from it."""
    return SoilZones(**files.load(Location(path, storage_options)))
