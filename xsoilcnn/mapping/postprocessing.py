"""Maps that follow from other maps, without running a model again."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from pyproj import CRS

from xsoilcnn._core.formats import MODEL_ATTRIBUTE
from xsoilcnn._core.workers import as_one_key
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


def smear_map(maps: xr.Dataset, ensemble: FittedModel, method: SmearingMethod, source: str | None) -> xr.DataArray:
    if "ensemble_median" not in maps:
        raise ValueError("The map has no band ensemble_median. Rename your median band to that.")
    median = maps["ensemble_median"]
    present = target_positions(median, ensemble.recipe)
    require_made_by(ensemble, maps, "ensemble_median")
    if any(factor != 1 for factor in band_units(median, ensemble.recipe)[1].values.ravel()):
        raise ValueError(
            "The map's units are not the model's, in which its mean is calibrated. Smear, and then convert."
        )
    targets = present.values.ravel().tolist()
    means, attrs = calibrate_means(ensemble, method, source, targets)
    if any(set(mean.inputs) - set(targets) for mean in means):
        raise ValueError("The mean of a part depends on all parts of its composition. Smear first, and then select.")
    planes = [median.variable[dict(zip(present.dims, at, strict=True))] for at in np.ndindex(present.shape)]
    smeared = [
        _cell_by_cell(mean.from_medians, *(planes[targets.index(t)] for t in mean.inputs)).data for mean in means
    ]
    stacked = np.stack(smeared).reshape(present.shape + planes[0].shape)
    mean = xr.DataArray(stacked, dims=present.dims + planes[0].dims).transpose(*median.dims)
    return _labelled(mean, median, "smeared_mean", attrs | {MODEL_ATTRIBUTE: fingerprint(ensemble)})


def model_error_profile(ensemble: FittedModel, profile: ErrorProfile, target: str, source: str | None) -> ErrorProfile:
    from scipy.spatial import KDTree

    own = calibration.cv_named(ensemble, source)
    if profile.variable == "distance":
        space, points = ensemble.space, _training_points(ensemble)
        values = np.full(len(points), np.nan)
        for train, held in own.dissimilarity.folds:
            values[held] = space.distance(KDTree(points[train]).query(points[held])[0])
    else:
        values = profile_values(own.dissimilarity, profile.variable)
    profile.threshold_ = own.dissimilarity.threshold
    rows = calibration.select_rows(own.rows, target, "cv")
    return profile.fit(rows.observed, rows.predicted, values[rows.position])


def distance_map(like: xr.DataArray, ensemble: FittedModel) -> xr.DataArray:
    """Metres from each cell of `like` to the nearest training point."""
    from scipy.spatial import KDTree

    frame, space = GridCoords.of(like), ensemble.space
    tree = KDTree(_training_points(ensemble))
    y, x = (
        xr.Variable(axis.dims, axis.values).chunk({axis.dims[0]: like.chunksizes[axis.dims[0]]})
        for axis in (frame.y, frame.x)
    )
    shared = {"tree": as_one_key(tree, "tree"), "crs": frame.grid.crs.to_wkt(), "space": as_one_key(space, "space")}
    metres = da.blockwise(_nearest, "yx", y.data, "y", x.data, "x", meta=np.empty((0, 0), np.float32), **shared)
    attrs = {"long_name": "distance to the nearest training point", "units": "m"}
    return _labelled(
        xr.DataArray(metres, dims=frame.dims).where(like.notnull()).transpose(*like.dims), like, "distance", attrs
    )


def expected_error_map(maps: xr.Dataset, profile: ErrorProfile) -> xr.DataArray:
    """Outside the area of applicability no held-out row tells the error, so there is none."""
    error = _cell_by_cell(profile.predict, maps[profile.variable]).where(maps["aoa"] == 1)
    attrs = {"long_name": f"expected {profile.metric.upper()}, from {profile.variable}"}
    return _labelled(error, maps["aoa"], "expected_error", attrs)


def _training_points(ensemble: FittedModel) -> np.ndarray:
    return ensemble.space.embed(ensemble.training.x.to_numpy(), ensemble.training.y.to_numpy())


def _nearest(y: np.ndarray, x: np.ndarray, tree: Any, crs: str, space: Space) -> np.ndarray:
    assert space.crs is not None
    east, north = transformer(CRS.from_wkt(crs), space.crs).transform(np.tile(x, len(y)), np.repeat(y, len(x)))
    placed, metres = np.isfinite(east + north), np.full(len(east), np.nan, np.float32)
    metres[placed] = space.distance(tree.query(space.embed(east[placed], north[placed]))[0])
    return metres.reshape(len(y), len(x))


def _cell_by_cell(function: Callable[..., np.ndarray], *bands: xr.DataArray | xr.Variable) -> Any:
    return xr.apply_ufunc(
        lambda *values: function(*values).astype(np.float32), *bands, dask="parallelized", output_dtypes=[np.float32]
    )


def _labelled(band: xr.DataArray, like: xr.DataArray, name: str, attrs: dict[str, Any]) -> xr.DataArray:
    result = xr.DataArray(band.data, like.coords, like.dims, name, attrs)
    result.encoding = {key: like.encoding[key] for key in ("grid_mapping",) if key in like.encoding}
    return result
