"""What users call on a cube or a map."""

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
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.bands.catalogue import model_bands, predictor_band
from xsoilcnn.cube.stores import open_store
from xsoilcnn.explain.maps import map_shap
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.explain.variables import Groups
from xsoilcnn.mapping.estimate import Estimate, estimate_cost
from xsoilcnn.mapping.lazy import map_lazily
from xsoilcnn.mapping.postprocessing import distance_map, expected_error_map, smear_map
from xsoilcnn.mapping.request import Request, TileSize
from xsoilcnn.mapping.stored import map_to_store
from xsoilcnn.mapping.totals import region_totals
from xsoilcnn.samples.recipe import Edge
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
    """Map a model over the cube: lazily, or into a Zarr store.

    All bands of a tile come from one task. Compute or write them together, as in ``maps.compute()`` or
    ``maps.to_zarr(...)``: each band computed alone runs the model again.

    Parameters
    ----------
    model
        Its predictors are matched to the cube's variables by name. Other variables are not read.
        A predictor may be a constant, such as ``cube.assign(depth=0.3)``. If any has a time dimension, the map
        keeps it. Derived layers are computed again from the cube's own.
    bands
        By default ``ensemble_median``, ``ensemble_sd``, ``smeared_mean`` (log transforms), ``pi90_lower``,
        ``pi90_upper``, ``di`` and ``aoa``. Others include ``ensemble_mean``, ``valid_mask``, ``lpd``,
        ``di_predictor``, ``pi95_upper`` and ``pi90_cv_plus_constant_lower``; docs/maps.md lists them all.
    store, storage_options
        A Zarr store to fill, by path or URL, and return opened. Use it for large maps: memory stays bounded,
        and repeating the call makes only the missing tiles. Another model, cube or option is refused.
    extent
        (west, south, east, north) in the cube's CRS, or polygons. The result is exactly that part of the
        whole map. On a global grid, a `west` above `east` crosses the antimeridian.
    weighting
        Whether each "point" or each "group" of the folds weighs alike in the intervals' calibration.
    tile_size
        The side of a tile in cells, or (rows, columns). It changes speed and memory, never values.
    device
        "cuda" runs networks and large DI searches on a GPU. Forests stay on the processor.
    precision
        "bfloat16" runs a CNN at about three digits, and nearly twice as fast, on a GPU or a processor that has it.
    edge
        "fill" predicts wherever the cell itself is complete, "strict" only where its whole window is.
        By default, as the model's samples were prepared.
    probe
        Before any tile, check that training profiles get their stored predictions from this cube. Switch it
        off for a cube that holds other data on purpose, such as a scenario.
    verify
        When resuming a `store`, read every finished tile and its cells again, to refuse an edited cube and to
        repair lost chunks. False checks only a few tiles, for a cube and a store that you know to be untouched.

    Returns
    -------
    xarray.Dataset
        The bands on the cube's coordinates, in the target's native units, NaN where nothing is predicted.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> model = xs.example_run().finalize(seeds=2)
    >>> maps = xs.example_landscape().cube.dsm.predict(model, bands=["ensemble_median", "aoa"])
    >>> maps.ensemble_median.shape, maps.ensemble_median.units
    ((80, 80), 't ha-1')
    """
    ensemble = fitted_model_of(model)
    wanted = model_bands(ensemble, bands, weighting, Hardware.of(device, precision))
    request = Request.of(cube, wanted, extent, tile_size, ensemble, edge)
    if store is None:
        return map_lazily(request, ensemble, probe)
    return map_to_store(request, ensemble, Location(store, storage_options), probe, verify, progress)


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
    """Estimate the time, memory and output size of ``predict(store=...)``, by timing a few `tiles`.

    They run on the active scheduler, so one worker of the kind that you would rent gives its figures.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, model = xs.example_landscape().cube, xs.example_run().finalize(seeds=1)
    >>> cube.dsm.estimate(model, tiles=1).cells
    6400
    """
    ensemble = fitted_model_of(model)
    wanted = model_bands(ensemble, bands, hardware=Hardware.of(device, precision))
    request = Request.of(cube, wanted, extent, tile_size, ensemble)
    return estimate_cost(request, as_integer("tiles", tiles), progress)


def open_map(store: Any, *, partial: bool = False, storage_options: StorageOptions = None) -> xr.Dataset:
    """Open a store that ``predict`` or ``aoa`` filled, lazily and with its CRS.

    An unfinished one is refused, since its missing tiles look like cells without data. With `partial` it opens,
    and the variable ``finished`` marks the cells that are written.

    Examples
    --------
    >>> import tempfile, xsoilcnn as xs
    >>> cube, model = xs.example_landscape().cube, xs.example_run().finalize(seeds=1)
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
    """Map the area of applicability, lazily or into a Zarr store. No model is run, and the cube may hold any data.

    Parameters
    ----------
    model
        A model, or a fitted `Applicability`.
    lpd
        Add the local point density: how many training points are nearer than the threshold.
    bands
        Any of ``di``, ``aoa``, ``lpd``, ``di_normalized`` (1 at the threshold), ``unseen_classes`` and
        ``di_predictor``: the predictor that adds most to the DI, as a position in its ``flag_meanings``.
    errors
        An error profile, which adds ``expected_error`` inside the area of applicability. One by distance
        needs a model. It is derived lazily from the other bands, and is not written to a `store`.
    store, storage_options, extent, tile_size, device, verify
        As in ``predict``.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, model = xs.example_landscape().cube, xs.example_run().finalize(seeds=1)
    >>> why = cube.assign(ndvi=cube.ndvi * 10_000).dsm.aoa(model, bands="di_predictor").di_predictor
    >>> why.flag_meanings.split()[int(why.values[0, 0])]
    'ndvi'
    """
    by_distance = errors is not None and errors.variable == "distance"
    names = measure_names(bands, lpd)
    names += [] if errors is None else ["aoa"] if by_distance else ["aoa", errors.variable]
    core = model.core_ if isinstance(model, Applicability) else fitted_model_of(model).primary_cv.dissimilarity
    if errors and not by_distance and errors.threshold_ not in {None, core.threshold}:
        raise ValueError(
            "This error profile was fitted on another DI: of other weights, folds or rows. "
            "Make it from the model or Applicability that you map."
        )
    wanted = BandSet(
        tuple(predictor_band(core, name) for name in dict.fromkeys(names)),
        core.encoding,
        core,
        hardware=Hardware.of(device),
    )
    fitted = None if isinstance(model, Applicability) else fitted_model_of(model)
    request = Request.of(cube, wanted, extent, tile_size, recipe=fitted.recipe if fitted else None)
    if fitted and fitted.recipe.derived:
        # Unlike the cells' own values, derived layers depend on the cells' size.
        fitted.require_resolution(request.layers.grid.resolution, "The cube has")
    if store is None:
        maps = map_lazily(request)
    else:
        maps = map_to_store(request, None, Location(store, storage_options), False, verify, progress)
    if by_distance:
        maps["distance"] = distance_map(maps["aoa"], fitted_model_of(model))
    return maps if errors is None else maps.assign(expected_error=expected_error_map(maps, errors))


def smear(
    maps: xr.Dataset, model: Model, method: SmearingMethod = "global", *, source: str | None = None
) -> xr.DataArray:
    """Make a mean map, which may be summed, from the ``ensemble_median`` of a map that `model` made.

    `method` is that of `Smearing`. `source` names the run whose residuals to use, or "split" for the calibration set.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, model = xs.example_landscape().cube, xs.example_run().finalize(seeds=1)
    >>> maps = cube.dsm.predict(model, bands="ensemble_median").compute()
    >>> bool(abs(maps.dsm.smear(model) / maps.ensemble_median - model.smearing().factor_).max() < 1e-6)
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
    """Sum the map that `model` made over each polygon, with an interval that allows for correlated errors.

    Cells count by their true area and by the share of them that the polygon covers. Only the chunks under the
    polygons are computed. ``model.variogram()`` shows the correlation that is assumed.

    Parameters
    ----------
    regions
        A GeoDataFrame, a file of polygons, or shapes in the map's CRS.
    model
        The one that made the map. Any other is refused.
    band
        By default the mean surface: ``smeared_mean``, or for a target without a transform the seeds' mean or median.
        Its attribute `units` gives those of the result.
    level
        The coverage of `lower` to `upper`.
    area_units
        "m2", "ha" or "km2". If the band's `units` are per area, such as t/ha, totals are in tonnes whichever it is.
    label
        The column that names the regions. By default, their index.

    Returns
    -------
    pandas.DataFrame
        A row per region, and per target, depth and time if the map has several: the mapped `area`, its `mean` and
        `total`, the total's `lower` and `upper` bounds, the share `outside_aoa`, the region's `unmapped_area`,
        `total_units`, and the mean's bounds, `mean_lower` and `mean_upper`. A region without mapped cells has NaN.

    Examples
    --------
    >>> import shapely, xsoilcnn as xs
    >>> cube, model = xs.example_landscape().cube, xs.example_run().finalize(seeds=2)
    >>> row = cube.dsm.predict(model).dsm.totals(shapely.box(*cube.rio.bounds()), model, area_units="ha").iloc[0]
    >>> bool(row.lower < row.total < row.upper), row.total_units
    (True, 't')
    """
    return region_totals(maps, regions, fitted_model_of(model), band, level, area_units, label, progress)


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
    """Map SHAP values, lazily. ``xs.plot_explanation`` draws the result.

    A cell costs up to a hundred predictions a variable, so start with a `stride` or an `extent`. Every cell takes the
    same `max_draws` draws, so its values depend on neither. Only the backgrounds are read at once.

    Parameters
    ----------
    method, **options
        An ``xs.SHAP(...)``, or its options as keywords.
    groups, samples, target
        As in ``model.importance``.
    stride
        Explain every `stride`-th row and column, on a grid that is that much coarser.
    extent, tile_size, edge, probe
        As in ``predict``.

    Returns
    -------
    xarray.Dataset
        ``shap`` and its ``shap_se`` on dimension ``variable``, which lead from ``reference`` to ``modelled``, the
        seeds' mean on the modelled scale; ``dominant``, a position along ``variable``; and ``prediction``, the
        map's median in native units.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, model = xs.example_landscape().cube, xs.example_run().finalize(seeds=1)
    >>> dict(cube.dsm.explain(model, stride=10).shap.sizes)
    {'variable': 6, 'y': 8, 'x': 8}
    """
    ensemble, explanation = fitted_model_of(model), model._explanation(method, groups, samples, target, options)
    request = Request.of(cube, model_bands(ensemble, "ensemble_median"), extent, tile_size, ensemble, edge)
    return map_shap(request, explanation, as_integer("stride", stride), probe)
