"""Maps that follow from other maps, without running a model again."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from pyproj import CRS

from xsoilcnn._core.formats import MODEL_ATTRIBUTE
from xsoilcnn._core.workers import as_shared_task
from xsoilcnn.applicability.error_profile import ErrorProfile
from xsoilcnn.applicability.estimator import profile_values
from xsoilcnn.bands.axes import band_units, target_positions
from xsoilcnn.bands.band_kinds import calibrate_means
from xsoilcnn.ensemble import calibration
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.storage import fingerprint, require_made_by
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.geo.grid import transformer
from xsoilcnn.uncertainty.smearing import SmearingMethod


def smear_map(maps: xr.Dataset, fitted: FittedModel, method: SmearingMethod, source: str | None) -> xr.DataArray:
    """Return the mean that follows from a map's `ensemble_median`, calibrated on the cross-validation `source`."""
    if "ensemble_median" not in maps:
        raise ValueError("The map has no band ensemble_median. Rename your median band to that.")
    median = maps["ensemble_median"]
    positions = target_positions(median, fitted.recipe)
    require_made_by(fitted, maps, "ensemble_median")
    _, to_model_units = band_units(median, fitted.recipe)
    if (to_model_units != 1).any():
        raise ValueError(
            "The map's units are not the model's, in which its mean is calibrated. Smear, and then convert."
        )
    targets = positions.values.ravel().tolist()
    estimators, attrs = calibrate_means(fitted, method, source, targets)
    needed_targets = {target for estimator in estimators for target in estimator.inputs}
    if not needed_targets <= set(targets):
        raise ValueError("The mean of a part depends on all parts of its composition. Smear first, and then select.")

    medians = [median.variable[dict(zip(positions.dims, index, strict=True))] for index in np.ndindex(positions.shape)]
    means = []
    for estimator in estimators:
        inputs = [medians[targets.index(target)] for target in estimator.inputs]
        means.append(_apply_to_cells(estimator.from_medians, *inputs).data)
    stacked = np.stack(means).reshape(positions.shape + medians[0].shape)
    mean = xr.DataArray(stacked, dims=positions.dims + medians[0].dims).transpose(*median.dims)
    return _label_like(mean, median, "smeared_mean", attrs | {MODEL_ATTRIBUTE: fingerprint(fitted)})


def model_error_profile(fitted: FittedModel, profile: ErrorProfile, target: str, source: str | None) -> ErrorProfile:
    """Fit `profile` to a target's out-of-fold errors in the cross-validation `source`, and return it."""
    cv = calibration.cv_named(fitted, source)
    if profile.variable == "distance":
        values = _held_out_distances(fitted, cv.dissimilarity.folds)
    else:
        values = profile_values(cv.dissimilarity, profile.variable)
    profile.threshold_ = cv.dissimilarity.threshold
    rows = calibration.select_rows(cv.rows, target, "cv")
    return profile.fit(rows.observed, rows.predicted, values[rows.position])


def expected_error_map(maps: xr.Dataset, profile: ErrorProfile) -> xr.DataArray:
    """Return the error that `profile` expects in each cell.

    It is NaN outside the area of applicability, where no held-out row tells the error.
    """
    error = _apply_to_cells(profile.predict, maps[profile.variable]).where(maps["aoa"] == 1)
    attrs = {"long_name": f"expected {profile.metric.upper()}, from {profile.variable}"}
    return _label_like(error, maps["aoa"], "expected_error", attrs)


def distance_map(like: xr.DataArray, fitted: FittedModel) -> xr.DataArray:
    """Return the metres from each cell of `like` to the nearest training point, and NaN where `like` is."""
    from scipy.spatial import KDTree

    coords = GridCoords.from_xarray(like)
    y_dim, x_dim = coords.dims
    y = xr.Variable([y_dim], coords.y.values).chunk({y_dim: like.chunksizes[y_dim]})
    x = xr.Variable([x_dim], coords.x.values).chunk({x_dim: like.chunksizes[x_dim]})
    metres = da.blockwise(
        _distances_to_nearest,
        "yx",
        y.data,
        "y",
        x.data,
        "x",
        meta=np.empty((0, 0), np.float32),
        tree=as_shared_task(KDTree(_training_points(fitted)), "tree"),
        crs=coords.grid.crs.to_wkt(),
        space=as_shared_task(fitted.space, "space"),
    )
    distance = xr.DataArray(metres, dims=coords.dims).where(like.notnull()).transpose(*like.dims)
    attrs = {"long_name": "distance to the nearest training point", "units": "m"}
    return _label_like(distance, like, "distance", attrs)


def _training_points(fitted: FittedModel) -> np.ndarray:
    """Return the training rows' places in the space where the model measures distances."""
    return fitted.space.embed(fitted.training.x.to_numpy(), fitted.training.y.to_numpy())


def _held_out_distances(fitted: FittedModel, folds: Any) -> np.ndarray:
    """Return the metres from each held-out row to the nearest row that its fold was trained on."""
    from scipy.spatial import KDTree

    points = _training_points(fitted)
    metres = np.full(len(points), np.nan)
    for train, test in folds:
        euclidean, _ = KDTree(points[train]).query(points[test])
        metres[test] = fitted.space.to_ground_distance(euclidean)
    return metres


def _distances_to_nearest(y: np.ndarray, x: np.ndarray, tree: Any, crs: str, space: Space) -> np.ndarray:
    """Return the metres from the cells of a chunk to the nearest point of `tree`, in the shape (len(y), len(x))."""
    assert space.crs is not None
    to_space = transformer(CRS.from_wkt(crs), space.crs)
    east, north = to_space.transform(np.tile(x, len(y)), np.repeat(y, len(x)))
    is_on_globe = np.isfinite(east + north)
    euclidean, _ = tree.query(space.embed(east[is_on_globe], north[is_on_globe]))
    metres = np.full(len(east), np.nan, np.float32)
    metres[is_on_globe] = space.to_ground_distance(euclidean)
    return metres.reshape(len(y), len(x))


def _apply_to_cells(function: Callable[..., np.ndarray], *bands: xr.DataArray | xr.Variable) -> Any:
    """Apply an elementwise `function` to `bands`, lazily if they are lazy. The result is float32."""
    return xr.apply_ufunc(
        lambda *values: function(*values).astype(np.float32), *bands, dask="parallelized", output_dtypes=[np.float32]
    )


def _label_like(band: xr.DataArray, like: xr.DataArray, name: str, attrs: dict[str, Any]) -> xr.DataArray:
    """Return the values of `band` with the coordinates and the grid mapping of `like`."""
    labelled = xr.DataArray(band.data, like.coords, like.dims, name, attrs)
    if "grid_mapping" in like.encoding:
        labelled.encoding["grid_mapping"] = like.encoding["grid_mapping"]
    return labelled
