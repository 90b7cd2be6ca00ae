"""The calls that turn a cube into a map, and a map into means, totals and scores."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.compute import Device, Hardware, Precision
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.api.model import Model, fitted_model_of
from xsoilcnn.applicability.assessment import measure_names
from xsoilcnn.applicability.error_profile import ErrorProfile
from xsoilcnn.applicability.estimator import Applicability
from xsoilcnn.bands.catalogue import model_bands
from xsoilcnn.cube.stores import open_store
from xsoilcnn.explain.maps import map_shap
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.explain.variables import Groups
from xsoilcnn.mapping.applicability import map_applicability
from xsoilcnn.mapping.estimate import Estimate, estimate_cost
from xsoilcnn.mapping.lazy import map_lazily
from xsoilcnn.mapping.matching import MatchOptions
from xsoilcnn.mapping.postprocessing import smear_map
from xsoilcnn.mapping.request import MapRequest, TileSize
from xsoilcnn.mapping.stored import map_to_store
from xsoilcnn.mapping.totals import region_totals
from xsoilcnn.mapping.validation import Validation, validate_map
from xsoilcnn.mapping.validation_design import Weights
from xsoilcnn.samples.dates import Period
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns, depth_names
from xsoilcnn.samples.points import read_points
from xsoilcnn.samples.recipe import Edge
from xsoilcnn.samples.targets import CompositionChoice, MinimumChoice, TableNodata, TargetDeclaration
from xsoilcnn.tables.files import TableSource
from xsoilcnn.uncertainty.conformal import Weighting
from xsoilcnn.uncertainty.smearing import SmearingMethod


def predict(
    cube: xr.Dataset,
    model: Model,
    *,
    bands: str | Iterable[str] | None = None,
    store: Any = None,
    extent: Any = None,
    tile_size: TileSize = None,
    device: Device = None,
    precision: Precision = "float32",
    weighting: Weighting = "point",
    edge: Edge | None = None,
    probe: bool = True,
    verify: bool = True,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Map a model over the cube, lazily or into a Zarr store.

    All bands of a tile come from one task. Compute or write them together, as in ``maps.compute()`` or
    ``maps.to_zarr(...)``, because each band that is computed alone runs the model again.

    Parameters
    ----------
    model : Model
        The model to map. Its predictors are matched to the cube's variables by name, and other variables are not
        read. A predictor may be a constant, such as ``cube.assign(depth=0.3)``. If any has a time dimension, the
        map keeps it. Derived layers are computed again from the cube's layers.
    bands : str or iterable of str, optional
        The bands to map. By default ``ensemble_median``, ``ensemble_sd``, ``smeared_mean`` (for log transforms),
        ``pi90_lower``, ``pi90_upper``, ``di`` and ``aoa``. The predictive distribution also gives any quantile
        (``q05``, ``q50``, ``q97p5``), ``prediction_sd``, and the probability of passing a threshold (``above_5p5``,
        ``below_m0p5``), where p is the decimal point and m a minus. Others include ``ensemble_mean``, ``valid_mask``,
        ``lpd``, ``di_predictor``, ``pi95_upper`` and ``pi90_cv_plus_constant_lower``. docs/maps.md lists them all.
    store : str or path-like, optional
        The path or URL of a Zarr store to fill. Use it for large maps: memory stays bounded, and repeating the call
        makes only the missing tiles. A store that was begun with another model, cube or option is refused.
        By default nothing is written, and the map is lazy.
    extent : tuple of float or polygons, optional
        The part to map: (west, south, east, north) in the cube's CRS, or polygons. The result is exactly that part
        of the whole map. On a global grid, a west above east crosses the antimeridian. By default the whole cube.
    tile_size : int or (int, int), optional
        The side of a tile in cells, or its (rows, columns). It changes speed and memory, never values.
    device : str or torch.device, optional
        "cuda" runs networks and large DI searches on a GPU. Forests stay on the CPU. By default all runs there.
    precision : {"float32", "bfloat16"}, default "float32"
        "bfloat16" runs a CNN at about three digits, and nearly twice as fast, on a GPU or a CPU that supports it.
    weighting : {"point", "group"}, default "point"
        Whether each point or each group of the folds has the same weight when the intervals are calibrated.
    edge : {"fill", "strict"}, optional
        "fill" predicts wherever the cell itself has all predictors, and "strict" only where its whole window has.
        By default, as the model's samples were prepared.
    probe : bool, default True
        Whether to check, before any tile, that training profiles get their stored predictions from this cube.
        Switch it off for a cube that holds other data on purpose, such as a scenario.
    verify : bool, default True
        When a `store` is resumed, whether to read every finished tile and its cells again, to refuse an edited cube
        and to repair lost chunks. False checks only a few tiles, for a cube and a store known to be untouched.
    storage_options : dict, optional
        The options of the file system of a `store` that is a URL, such as credentials.
    progress : bool, optional
        Whether to show a progress bar while a `store` is filled. By default, in terminals and notebooks.

    Returns
    -------
    xarray.Dataset
        The bands on the cube's coordinates, in the target's native units, with NaN where nothing is predicted.
        They are Dask arrays, which either run the model or read the filled `store`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10), units="t ha-1")
    >>> maps = cube.dsm.predict(model, bands=["ensemble_median", "aoa"]).compute()
    >>> maps.ensemble_median.shape, maps.ensemble_median.units
    ((24, 24), 't ha-1')
    """
    fitted = fitted_model_of(model)
    band_set = model_bands(fitted, bands, weighting, Hardware.from_arguments(device, precision))
    request = MapRequest.from_cube(cube, band_set, extent, tile_size, fitted, edge)
    if store is None:
        return map_lazily(request, fitted, probe)
    return map_to_store(request, fitted, Location(store, storage_options), probe, verify, progress)


def estimate(
    cube: xr.Dataset,
    model: Model,
    *,
    bands: str | Iterable[str] | None = None,
    extent: Any = None,
    tile_size: TileSize = None,
    device: Device = None,
    precision: Precision = "float32",
    tiles: int = 3,
    progress: bool | None = None,
) -> Estimate:
    """Estimate the time, memory and output size of ``predict(store=...)``, by timing a few tiles.

    The tiles run on the active scheduler, so one worker of the kind that you would rent gives that kind's figures.

    Parameters
    ----------
    model : Model
        The model to map.
    bands : str or iterable of str, optional
        The bands to map. By default those of ``predict``.
    extent : tuple of float or polygons, optional
        The part to map: (west, south, east, north) in the cube's CRS, or polygons. By default the whole cube.
    tile_size : int or (int, int), optional
        The side of a tile in cells, or its (rows, columns).
    device : str or torch.device, optional
        "cuda" runs networks and large DI searches on a GPU. By default all runs on the CPU.
    precision : {"float32", "bfloat16"}, default "float32"
        The precision at which a CNN runs.
    tiles : int, default 3
        The number of tiles to time.
    progress : bool, optional
        Whether to show a progress bar. By default, in terminals and notebooks.

    Returns
    -------
    Estimate
        The core time, the memory of a thread and the size of the store.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10))
    >>> cube.dsm.estimate(model, tiles=1).cells
    576
    """
    fitted = fitted_model_of(model)
    band_set = model_bands(fitted, bands, hardware=Hardware.from_arguments(device, precision))
    request = MapRequest.from_cube(cube, band_set, extent, tile_size, fitted)
    return estimate_cost(request, as_integer("tiles", tiles), progress)


def open_map(store: Any, *, partial: bool = False, storage_options: StorageOptions = None) -> xr.Dataset:
    """Open a store that ``predict`` or ``aoa`` filled, lazily and with its CRS.

    Parameters
    ----------
    store : str or path-like
        The path or URL of the Zarr store.
    partial : bool, default False
        Whether to open an unfinished store, with a variable ``finished`` that marks the cells that are written.
        By default it is refused, since its missing tiles look like cells without data.
    storage_options : dict, optional
        The options of the file system of a URL, such as credentials.

    Returns
    -------
    xarray.Dataset
        The bands, as Dask arrays.

    Examples
    --------
    >>> import tempfile
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10))
    >>> with tempfile.TemporaryDirectory() as store:
    ...     _ = cube.dsm.predict(model, bands="aoa", store=store)
    ...     print(xs.open_map(store).aoa.rio.crs)
    EPSG:4326
    """
    return open_store(Location(store, storage_options), partial)


def aoa(
    cube: xr.Dataset,
    model: Model | Applicability,
    *,
    lpd: bool = False,
    bands: str | Iterable[str] = ("di", "aoa"),
    errors: ErrorProfile | None = None,
    store: Any = None,
    extent: Any = None,
    tile_size: TileSize = None,
    device: Device = None,
    verify: bool = True,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Map the area of applicability (AOA), lazily or into a Zarr store.

    A cell is inside the AOA if its dissimilarity index (DI), the distance of its predictors to those of the nearest
    training point, is within the threshold. No model is run, and the cube may hold any data, such as a scenario.

    Parameters
    ----------
    model : Model or Applicability
        A model, or a fitted `Applicability`, whose training points the cells are compared with.
    lpd : bool, default False
        Whether to add the local point density: the number of training points that are nearer than the threshold.
    bands : str or iterable of str, default ("di", "aoa")
        Any of ``di``, ``aoa``, ``lpd``, ``di_normalized`` (1 at the threshold), ``unseen_classes`` and
        ``di_predictor``. The last is the predictor that adds most to the DI, as a position in its ``flag_meanings``.
    errors : ErrorProfile, optional
        An error profile, which adds the band ``expected_error`` inside the AOA. A profile by distance needs a
        `Model`. The band is derived lazily from the others, and is not written to a `store`.
    store : str or path-like, optional
        The path or URL of a Zarr store to fill, or to resume. By default nothing is written, and the map is lazy.
    extent : tuple of float or polygons, optional
        The part to map: (west, south, east, north) in the cube's CRS, or polygons. By default the whole cube.
    tile_size : int or (int, int), optional
        The side of a tile in cells, or its (rows, columns). It changes speed and memory, never values.
    device : str or torch.device, optional
        "cuda" runs large DI searches on a GPU. By default all runs on the CPU.
    verify : bool, default True
        When a `store` is resumed, whether to check every finished tile or only a few, as in ``predict``.
    storage_options : dict, optional
        The options of the file system of a `store` that is a URL, such as credentials.
    progress : bool, optional
        Whether to show a progress bar while a `store` is filled. By default, in terminals and notebooks.

    Returns
    -------
    xarray.Dataset
        The bands on the cube's coordinates, as Dask arrays. ``aoa`` is 1 inside and 0 outside.

    Examples
    --------
    With NDVI in the wrong units, every cell is outside, and ``di_predictor`` says why.

    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10))
    >>> unscaled = cube.assign(ndvi=cube.ndvi * 10_000)
    >>> maps = unscaled.dsm.aoa(model, bands=["aoa", "di_predictor"]).compute()
    >>> int(maps.aoa.sum())
    0
    >>> names = maps.di_predictor.flag_meanings.split()
    >>> names[int(maps.di_predictor[0, 0])]
    'ndvi'
    """
    return map_applicability(
        cube,
        model if isinstance(model, Applicability) else fitted_model_of(model),
        measure_names(bands, lpd),
        errors=errors,
        location=None if store is None else Location(store, storage_options),
        extent=extent,
        tile_size=tile_size,
        hardware=Hardware.from_arguments(device),
        verify=verify,
        progress=progress,
    )


def smear(
    maps: xr.Dataset, model: Model, method: SmearingMethod = "global", *, source: str | None = None
) -> xr.DataArray:
    """Turn the map's ``ensemble_median`` into a map of means, which may be summed.

    It knows only the median. The ``smeared_mean`` that ``predict`` maps also follows each cell's own spread.

    Parameters
    ----------
    model : Model
        The model that made the map. Any other is refused.
    method : {"global", "level", "total"}, default "global"
        How the smearing factor is estimated. See `Smearing`.
    source : str, optional
        The run whose residuals to use, from ``model.sources``, or "split" for the calibration set. By default the
        model's own run.

    Returns
    -------
    xarray.DataArray
        The band ``smeared_mean``, which is lazy if the map is.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10), transform="log")
    >>> maps = cube.dsm.predict(model, bands="ensemble_median").compute()
    >>> factors = maps.dsm.smear(model) / maps.ensemble_median
    >>> bool(abs(factors - model.smearing().factor_).max() < 1e-6)
    True
    """
    return smear_map(maps, fitted_model_of(model), method, source)


def totals(
    maps: xr.Dataset,
    regions: Any,
    model: Model,
    *,
    band: str | None = None,
    level: float = 0.9,
    area_units: str = "m2",
    label: str | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Sum the map over each polygon, with an interval that allows for correlated errors.

    Cells count by their true area and by the share of them that the polygon covers. Only the chunks under the
    polygons are computed. ``model.variogram()`` shows the correlation that is assumed.

    Parameters
    ----------
    regions : geopandas.GeoDataFrame, path-like or shapely geometries
        The polygons: a GeoDataFrame, a file, or shapes in the map's CRS.
    model : Model
        The model that made the map. Any other is refused.
    band : str, optional
        The band to sum, whose attribute ``units`` gives those of the result. By default the mean surface:
        ``smeared_mean`` or, for a target without a transform, the seeds' mean or median.
    level : float, default 0.9
        The coverage of the interval from ``lower`` to ``upper``.
    area_units : {"m2", "ha", "km2"}, default "m2"
        The units of areas. If the band's units are per area, such as t/ha, totals are in tonnes whichever it is.
    label : str, optional
        The column of `regions` that names them. By default, their index.
    progress : bool, optional
        Whether to show a progress bar. By default, in terminals and notebooks.

    Returns
    -------
    pandas.DataFrame
        A row for each region, and for each target, depth and time if the map has several. The columns are the mapped
        ``area``, its ``mean`` and ``total``, the total's ``lower`` and ``upper`` bounds, the share ``outside_aoa``,
        the region's ``unmapped_area``, ``total_units``, and the mean's bounds, ``mean_lower`` and ``mean_upper``.
        A region without mapped cells has NaN.

    Examples
    --------
    >>> import shapely
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10), transform="log", units="t ha-1")
    >>> maps = cube.dsm.predict(model, bands="smeared_mean")
    >>> region = shapely.box(*cube.rio.bounds())
    >>> row = maps.dsm.totals(region, model, area_units="ha").iloc[0]
    >>> bool(row.lower < row.total < row.upper), row.total_units
    (True, 't')
    """
    return region_totals(maps, regions, fitted_model_of(model), band, level, area_units, label, progress)


def validate(
    maps: xr.Dataset,
    points: TableSource,
    target: Names,
    *,
    strata: str | None = None,
    weights: Weights = None,
    clusters: str | None = None,
    bands: str | Iterable[str] | None = None,
    x: str | None = None,
    y: str | None = None,
    crs: Any = None,
    depth: DepthColumns = "auto",
    depth_units: DepthUnits = None,
    time: str | None = None,
    time_period: Period = None,
    composition: CompositionChoice = "auto",
    target_min: MinimumChoice = None,
    target_nodata: TableNodata = None,
) -> Validation:
    """Score the map on an independent probability sample, with standard errors.

    The estimates are design-based (Brus, Kempen and Heuvelink 2011). They speak for the whole map if the points were
    drawn at random and took no part in the model. Only the chunks under the points are computed.

    Parameters
    ----------
    points : GeoDataFrame, DataFrame, str or path
        The observations in the map's units, or a file of them, as in ``prepare``.
    target : str or list of str
        The column that was measured, or several. If the map has several targets, they are matched by name.
    strata : str, optional
        The column that names each point's stratum. By default the sample is not stratified.
    weights : str or dict, optional
        The column of inclusion weights: the area that each point stands for, or 1 / its inclusion probability.
        Or, with `strata`, a mapping from each stratum to its area. Any unit serves. By default all points count alike.
    clusters : str, optional
        The column that names the points that were drawn together, such as a transect. By default each point is a
        draw of its own or, in a map with time steps, each place.
    bands : str or iterable of str, optional
        The bands to score. By default all that predict the target or its distribution. A name that is not one of
        xsoilcnn's bands is scored as a prediction, so a map from elsewhere can be compared.
    x, y : str, optional
        The coordinate columns. By default the geometry, or columns with the usual names.
    crs : str, int or CRS, optional
        The CRS of the points, where they have no geometry that gives it.
    depth : "auto", (str, str) or None, default "auto"
        The columns of each row's top and bottom, by default ``top`` and ``bottom``. Each of the map's depths is
        scored by itself, on the rows of that very layer.
    depth_units : {"cm", "m", "dm", "mm", "in", "ft"}, optional
        The units of the depths. By default cm.
    time : str, optional
        The column of dates, for a map with time steps. By default, the one called date or time.
    time_period : {"D", "M", "Y"}, optional
        Match a point with the step in its day, month or year. By default the day must match.
    composition : "auto", list of str or None, default "auto"
        Targets that are parts of a whole, which are rescaled to sum to 100. By default sand, silt and clay.
    target_min : float or dict, optional
        Targets at or below it count as not measured. It may be a mapping by target.
    target_nodata : float, list of float or False, optional
        The code, or all the codes, for "not measured". By default, a target that looks like one is refused.

    Returns
    -------
    Validation
        The mean error (``bias``), MAE, RMSE, NSE and CCC of each prediction, and the coverage and score of each
        interval and quantile: for the whole map, and inside and outside its AOA. It lists the points not used.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=140)
    >>> model = cube.dsm.fit(profiles[:100], "soc_stock", model=xs.RandomForest(10))
    >>> validation = cube.dsm.predict(model).dsm.validate(profiles[100:], "soc_stock")
    >>> coverage = validation.summary.loc["soc_stock", "pi90", "coverage"]
    >>> coverage.index.tolist(), int(coverage.n)
    (['estimate', 'standard_error', 'n'], 40)
    """
    targets = TargetDeclaration.from_arguments(target, None, composition, None, target_min, target_nodata)
    design_columns = [name for name in (strata, weights, clusters) if isinstance(name, str)]
    as_read = read_points(points, x, y, crs, [*targets.properties, time, *depth_names(depth), *design_columns])
    options = MatchOptions(depth, depth_units, time, time_period)
    return validate_map(maps, as_read, targets, options, bands, strata, weights, clusters)


def explain(
    cube: xr.Dataset,
    model: Model,
    method: SHAP | str = "shap",
    *,
    groups: Groups = None,
    samples: xr.Dataset | None = None,
    target: str | None = None,
    extent: Any = None,
    stride: int = 1,
    tile_size: TileSize = None,
    edge: Edge | None = None,
    probe: bool = True,
    **options: Any,
) -> xr.Dataset:
    """Map SHAP values lazily, for ``xs.plot_explanation`` to draw.

    A cell costs up to a hundred predictions for each variable, so start with a `stride` or an `extent`. Every cell
    takes the same ``max_draws`` draws, so its values depend on neither. Only the backgrounds are read at once.

    Parameters
    ----------
    model : Model
        The model to explain.
    method : SHAP or "shap", default "shap"
        The method, with its options.
    groups : mapping or "channel", optional
        Predictors to treat as one variable, by theme, as in `Model.importance`.
    samples : xarray.Dataset, optional
        The samples that the model was trained on. Only a model from `load_model` needs them.
    target : str, optional
        The target to explain. By default the first.
    extent : tuple of float or polygons, optional
        The part to map: (west, south, east, north) in the cube's CRS, or polygons. By default the whole cube.
    stride : int, default 1
        The step between the rows and columns that are explained. The map's grid is that much coarser.
    tile_size : int or (int, int), optional
        The side of a tile in cells, or its (rows, columns).
    edge : {"fill", "strict"}, optional
        Which cells are explained near gaps, as in ``predict``. By default, as the model's samples were prepared.
    probe : bool, default True
        Whether to check first that training profiles get their stored predictions from this cube.
    **options
        Options of `SHAP`, such as ``max_draws``.

    Returns
    -------
    xarray.Dataset
        ``shap`` and its standard error ``shap_se`` have the dimension ``variable``. The SHAP values add up from
        ``reference`` to ``modelled``, which is the seeds' mean on the modelled scale. ``dominant`` is a position
        along ``variable``, and ``prediction`` is the map's median in native units.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10))
    >>> dict(cube.dsm.explain(model, stride=3).shap.sizes)
    {'variable': 6, 'y': 8, 'x': 8}
    """
    fitted = fitted_model_of(model)
    explanation = model._explanation(method, groups, samples, target, options)
    request = MapRequest.from_cube(cube, model_bands(fitted, "ensemble_median"), extent, tile_size, fitted, edge)
    return map_shap(request, explanation, as_integer("stride", stride), probe)
