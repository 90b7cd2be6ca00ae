"""Maps that follow from other maps, without running a model again."""

from collections.abc import Callable
from typing import Any

import dask
import numpy as np
import xarray as xr
from pyproj import CRS

from xsoilcnn.cube.frame import Frame
from xsoilcnn.cube.grid import transformer
from xsoilcnn.cube.sphere import Space
from xsoilcnn.training import calibration
from xsoilcnn.training.catalogue import smearing_attributes, target_attributes
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.uncertainty.applicability import profile_values
from xsoilcnn.uncertainty.error_profile import ErrorProfile
from xsoilcnn.uncertainty.smearing import SmearingMethod


def smear_map(maps: xr.Dataset, ensemble: Ensemble, method: SmearingMethod, source: str | None) -> xr.DataArray:
    targets = ensemble.recipe.targets
    if "ensemble_median" not in maps:
        raise ValueError("The map has no band ensemble_median. Rename your median band to that.")
    median = maps["ensemble_median"]
    present = np.ravel(median["target"]).tolist() if "target" in median.coords else list(targets)
    subject, named, _ = median.attrs.get("long_name", "").rpartition(": median of the seeds")
    if not {*present, *([subject] if named else [])} <= set(targets) or (
        len(present) > 1 and "target" not in median.dims
    ):
        raise ValueError(f"The map's targets are not the model's, which are {list(targets)}.")
    smearings = [
        calibration.smearing(ensemble, method, calibration.smearing_rows(ensemble, source, name), name)
        for name in present
    ]
    if "target" in median.dims:
        parts = [_cell_by_cell(one.mean, median.isel(target=[t])) for t, one in enumerate(smearings)]
        mean = xr.concat(parts, "target")
    else:
        mean = _cell_by_cell(smearings[0].mean, median)
    return _labelled(mean, median, "smeared_mean", target_attributes(ensemble, "mean") | smearing_attributes(smearings))


def model_error_profile(ensemble: Ensemble, profile: ErrorProfile, target: str, source: str | None) -> ErrorProfile:
    from scipy.spatial import KDTree

    own = calibration.source_named(ensemble, source)
    if profile.variable == "distance":
        space = Space(CRS.from_wkt(ensemble.recipe.crs))
        points = space.embed(ensemble.training.x.to_numpy(), ensemble.training.y.to_numpy())
        values = np.full(len(points), np.nan)
        for train, held in own.dissimilarity.folds:
            values[held] = space.distance(KDTree(points[train]).query(points[held])[0])
    else:
        values = profile_values(own.dissimilarity, profile.variable)
    profile.threshold_ = own.dissimilarity.threshold
    rows = calibration.rows_of(own.rows, target, "cv")
    return profile.fit(rows.observed, rows.predicted, values[rows.position])


def distance_map(like: xr.DataArray, ensemble: Ensemble) -> xr.DataArray:
    """Metres from each cell of `like` to the nearest training point."""
    from scipy.spatial import KDTree

    frame, space = Frame.of(like), Space(CRS.from_wkt(ensemble.recipe.crs))
    tree = KDTree(space.embed(ensemble.training.x.to_numpy(), ensemble.training.y.to_numpy()))
    y, x = (
        xr.Variable(axis.dims, axis.values).chunk({axis.dims[0]: like.chunksizes[axis.dims[0]]})
        for axis in (frame.y, frame.x)
    )
    options = {
        "tree": dask.delayed(tree, traverse=False),
        "crs": frame.grid.crs.to_wkt(),
        "space": dask.delayed(space, traverse=False),
    }
    metres = dask.array.blockwise(
        _nearest, "yx", y.data, "y", x.data, "x", meta=np.empty((0, 0), np.float32), **options
    )
    attrs = {"long_name": "distance to the nearest training point", "units": "m"}
    return _labelled(
        xr.DataArray(metres, dims=frame.dims).where(like.notnull()).transpose(*like.dims), like, "distance", attrs
    )


def expected_error_map(maps: xr.Dataset, profile: ErrorProfile) -> xr.DataArray:
    """Outside the area of applicability no held-out row tells the error, so there is none."""
    error = _cell_by_cell(profile.predict, maps[profile.variable]).where(maps["aoa"] == 1)
    attrs = {"long_name": f"expected {profile.metric.upper()}, from {profile.variable}"}
    return _labelled(error, maps["aoa"], "expected_error", attrs)


def _nearest(y: np.ndarray, x: np.ndarray, tree: Any, crs: str, space: Space) -> np.ndarray:
    assert space.crs is not None
    east, north = transformer(CRS.from_wkt(crs), space.crs).transform(np.tile(x, len(y)), np.repeat(y, len(x)))
    placed, metres = np.isfinite(east + north), np.full(len(east), np.nan, np.float32)
    metres[placed] = space.distance(tree.query(space.embed(east[placed], north[placed]))[0])
    return metres.reshape(len(y), len(x))


def _cell_by_cell(function: Callable[[np.ndarray], np.ndarray], band: xr.DataArray) -> xr.DataArray:
    return xr.apply_ufunc(
        lambda values: function(values).astype(np.float32), band, dask="parallelized", output_dtypes=[np.float32]
    )


def _labelled(band: xr.DataArray, like: xr.DataArray, name: str, attrs: dict[str, Any]) -> xr.DataArray:
    result = xr.DataArray(band.data, like.coords, like.dims, name, attrs)
    result.encoding = {key: like.encoding[key] for key in ("grid_mapping",) if key in like.encoding}
    return result
