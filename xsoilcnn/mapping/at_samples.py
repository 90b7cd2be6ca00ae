"""A model's bands at samples, from their patches."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from xsoilcnn.cube.predictors import find_complete
from xsoilcnn.learners.protocol import Patches
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.training.bands import compute_bands, resolve_bands
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.labels import band_variables, describe


def predict_samples(dataset: xr.Dataset, ensemble: Ensemble, band_names: str | Iterable[str] | None) -> xr.Dataset:
    bands, samples, encoding = resolve_bands(ensemble, band_names), Samples(dataset), ensemble.encoding
    ensemble.require_resolution(samples.recipe.resolution, "The samples have")
    raw, middle = samples.patches(encoding.predictors, ensemble.window), ensemble.window // 2
    needed = raw if ensemble.recipe.edge == "strict" else raw[:, :, middle, middle, None, None]
    valid = np.asarray(find_complete(needed, encoding.predictors).all(axis=(1, 2)))
    patches = Patches(raw, np.column_stack([samples.x, samples.y]), np.flatnonzero(valid), encoding)
    planes = compute_bands(
        ensemble,
        bands,
        valid,
        predict=lambda: ensemble.engine.predict_patches(patches),
        centres=lambda: raw[valid, :, middle, middle],
    )
    variables = band_variables(ensemble, bands, planes, ("sample",))
    taken = {*variables, "target", "target_units"} if len(ensemble.recipe.targets) > 1 else set(variables)
    coords = {name: c.variable for name, c in dataset.coords.items() if c.dims == ("sample",) and name not in taken}
    return describe(ensemble, xr.Dataset(variables, coords))
