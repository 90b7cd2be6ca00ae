"""Apply fitted zones to a cube, as a lazy map."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.workers import as_shared_task
from xsoilcnn.cube.predictors import flag_attributes
from xsoilcnn.cube.tiles import map_tiles
from xsoilcnn.zones.classifier import FIRST_POSTERIOR_PLANE, UNCERTAINTY_PLANE, ZONE_PLANE, Classifier
from xsoilcnn.zones.columns import match_columns
from xsoilcnn.zones.cubes import SoilLayers
from xsoilcnn.zones.result import SoilZones


def map_fitted_cube(cube: xr.Dataset, zones: SoilZones) -> xr.Dataset:
    """Map the cube that `zones` was fitted on. Its units are known from the fit, so no tile has to guess them."""
    return _lazy_map(cube, zones.classifier, convert=bool(zones.classifier.units.converted))


def map_new_cube(
    cube: xr.Dataset, zones: SoilZones, convert_units: bool | None, fit_options: Mapping[str, Any]
) -> xr.Dataset:
    """Map a cube with zones that the user has fitted before. Any `fit_options` come too late, and are refused."""
    if not isinstance(zones, SoilZones):
        raise TypeError(
            f"fitted must come from soil_zones or load_zones, not be a {type(zones).__name__}. To choose layers, "
            "pass variables=."
        )
    if fit_options:
        raise ValueError(
            f"{join_names(fit_options)} would need a new fit. Pass them to soil_zones, or leave out the zones."
        )
    return _lazy_map(cube, zones.classifier, zones.settings.resolve_conversion(convert_units))


def _lazy_map(cube: xr.Dataset, classifier: Classifier, convert: bool | None) -> xr.Dataset:
    soil = SoilLayers(cube)
    names = match_columns(classifier.columns, soil.names, "The cube")
    if convert is None and soil.has_conventional_units(names):
        convert = False
    coords = soil.layers.coords
    halo = 0
    planes = map_tiles(
        _classify_tile,
        soil.stack(names),
        coords.grid,
        halo,
        classifier.n_planes,
        classifier=as_shared_task(classifier, "zones"),
        convert=convert,
    )
    planes = coords.flip(planes[0])

    zone_numbers = list(range(1, classifier.mixture.n_components + 1))
    flags = flag_attributes([f"zone_{number}" for number in zone_numbers], first=1)
    variables = {
        "zone": xr.Variable(coords.dims, planes[ZONE_PLANE], {"long_name": "Soil zone"} | flags),
        "posterior": xr.Variable(
            ("zone_number", *coords.dims), planes[FIRST_POSTERIOR_PLANE:], {"long_name": "Probability of the zone"}
        ),
        "uncertainty": xr.Variable(coords.dims, planes[UNCERTAINTY_PLANE], {"long_name": "1 − the largest posterior"}),
    }
    source = f"xsoilcnn Gaussian mixture, {classifier.mixture.family}, of {', '.join(classifier.columns)}"
    maps = coords.dataset(variables).assign_coords(zone_number=zone_numbers)
    return maps.assign_attrs(title="Soil zones", source=source)


def _classify_tile(tile: np.ndarray, transform: Any, classifier: Classifier, convert: bool | None) -> np.ndarray:
    """Call the classifier as `map_tiles` calls a function. A zone does not depend on where the tile lies."""
    return classifier.classify_tile(tile, convert)
