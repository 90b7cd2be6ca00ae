"""A model's bands at samples, from their patches."""

import numpy as np
import xarray as xr
from pyproj import CRS

from xsoilcnn.cube.predictors import find_complete
from xsoilcnn.cube.windows import centre_cells
from xsoilcnn.learners.protocol import Patches
from xsoilcnn.mapping.request import way_to_model
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.training.axes import target_coords
from xsoilcnn.training.bands import BandSet
from xsoilcnn.training.catalogue import describe
from xsoilcnn.training.ensemble import Committee, Ensemble


def predict_samples(dataset: xr.Dataset, ensemble: Ensemble, bands: BandSet) -> xr.Dataset:
    samples, predictors, window = Samples(dataset), ensemble.recipe.predictors, ensemble.final.window
    ensemble.require_resolution(samples.recipe.resolution, "The samples have")
    raw = samples.patches(predictors, window)
    needed = raw if ensemble.recipe.edge == "strict" else centre_cells(raw)[..., None, None]
    valid = np.asarray(find_complete(needed, predictors).all(axis=(1, 2)))
    to_model = way_to_model(ensemble, CRS.from_wkt(samples.recipe.crs))
    coordinates = np.column_stack(to_model.transform(*samples.places.T)) if to_model else samples.places

    def predict(committee: Committee) -> np.ndarray:
        patches = Patches(raw, coordinates, np.flatnonzero(valid), committee.encoding, bands.hardware.device)
        return committee.engine.predict_patches(patches)

    variables = bands.variables(bands.compute(valid, predict, lambda: centre_cells(raw)[valid]), ["sample"])
    taken = {*variables, *target_coords(ensemble.recipe)}
    coords = {name: c.variable for name, c in dataset.coords.items() if c.dims == ("sample",) and name not in taken}
    return describe(ensemble, xr.Dataset(variables, coords))
