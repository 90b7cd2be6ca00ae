"""The map of the area of applicability, which reads the predictors and runs no model."""

from collections.abc import Sequence

import xarray as xr

from xsoilcnn._core.compute import Hardware
from xsoilcnn._core.storage import Location
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.applicability.error_profile import ErrorProfile
from xsoilcnn.applicability.estimator import Applicability
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.bands.catalogue import predictor_band
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.mapping.lazy import map_lazily
from xsoilcnn.mapping.postprocessing import distance_map, expected_error_map
from xsoilcnn.mapping.request import MapRequest, TileSize
from xsoilcnn.mapping.stored import map_to_store


def map_applicability(
    cube: xr.Dataset,
    model: FittedModel | Applicability,
    measures: Sequence[str],
    *,
    errors: ErrorProfile | None,
    location: Location | None,
    extent: object,
    tile_size: TileSize,
    hardware: Hardware,
    verify: bool,
    progress: bool | None,
) -> xr.Dataset:
    """Map `measures` such as "di" and "aoa", lazily or into the store at `location`.

    With `errors`, the map also has the expected error and the bands that it follows from.
    """
    if isinstance(model, Applicability):
        fitted = None
        recipe = model.recipe_
        dissimilarity = model.core_
    else:
        fitted = model
        recipe = model.recipe
        dissimilarity = model.primary_cv.dissimilarity
    if errors is not None:
        _require_matching_profile(errors, dissimilarity, fitted)
        measures = [*measures, *_measures_needed_by(errors)]

    bands = tuple(predictor_band(dissimilarity, measure) for measure in dict.fromkeys(measures))
    band_set = BandSet(bands, dissimilarity.encoding, dissimilarity, hardware=hardware)
    request = MapRequest.from_cube(cube, band_set, extent, tile_size, recipe=recipe)
    if recipe and recipe.derived:
        # Unlike the cells' own values, derived layers depend on the cells' size.
        recipe.require_resolution(request.layers.grid.resolution, "The cube has")

    if location is None:
        maps = map_lazily(request)
    else:
        maps = map_to_store(request, None, location, use_probe=False, verify=verify, progress=progress)
    if errors is None:
        return maps
    if fitted and errors.variable == "distance":
        maps["distance"] = distance_map(maps["aoa"], fitted)
    return maps.assign(expected_error=expected_error_map(maps, errors))


def _measures_needed_by(errors: ErrorProfile) -> list[str]:
    """Return the measures that the expected error follows from. Distance is no measure, and is computed later."""
    if errors.variable == "distance":
        return ["aoa"]
    return ["aoa", errors.variable]


def _require_matching_profile(errors: ErrorProfile, dissimilarity: Dissimilarity, fitted: FittedModel | None) -> None:
    """Refuse an error profile whose variable this map cannot reproduce."""
    if errors.variable == "distance":
        if fitted is None:
            raise TypeError(
                "This needs a Model, not Applicability: an error profile by distance is mapped from the training "
                "points' coordinates. Pass the model that the profile came from."
            )
    elif errors.threshold_ not in {None, dissimilarity.threshold}:
        raise ValueError(
            "This error profile was fitted on another DI: of other weights, folds or rows. "
            "Make it from the model or Applicability that you map."
        )
