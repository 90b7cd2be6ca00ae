"""The one tile function, from a NumPy block with its halo to the requested bands; and the same at samples."""

import numpy as np
import xarray as xr
from affine import Affine
from numpy.lib.stride_tricks import sliding_window_view
from pyproj import CRS, Transformer

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.workers import reuse_freed_memory
from xsoilcnn.bands.axes import target_coords
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.bands.catalogue import add_map_metadata
from xsoilcnn.cube.predictors import find_complete
from xsoilcnn.cube.tiles import centre_cells
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.geo.grid import transformer
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.recipe import Edge


def halo_for(bands: BandSet, edge: Edge) -> int:
    """Half the largest window, unless nothing asked for looks beyond a cell."""
    return bands.final.window // 2 if bands.final and (edge == "strict" or bands.needs_members) else 0


def predict_tile(block: np.ndarray, transform: Affine, *, bands: BandSet, edge: Edge) -> np.ndarray:
    """Turn raw (predictor, y, x) values, with a halo of `halo_for`, into (plane, y, x) without it."""
    reuse_freed_memory()
    halo = halo_for(bands, edge)
    inside = np.s_[..., halo : block.shape[1] - halo, halo : block.shape[2] - halo]
    complete = find_complete(block[None], bands.encoding.predictors)[0]
    valid = complete[inside]
    if edge == "strict":
        for axis in (0, 1):
            valid = complete = sliding_window_view(complete, 2 * halo + 1, axis).all(axis=-1)
    if bands.area:
        valid = valid & bands.area.cells(transform, valid.shape)

    def predict(committee: SeedEnsemble) -> np.ndarray:
        channels = committee.encoding.encode(block[None])[0]
        return committee.engine.predict_tile(Tile(channels, valid, transform, bands.hardware, bands.to_model))

    return bands.compute(
        valid, predict, centres=lambda: _rows_at(np.ascontiguousarray(block), np.argwhere(valid) + halo)
    )


@kernel
def _rows_at(block: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """(cell, predictor) values. Runs of cells share cache lines, which NumPy's indexing would fetch for each."""
    rows = np.empty((len(cells), len(block)), block.dtype)
    for start in range(0, len(cells), 64):
        for predictor in range(len(block)):
            for cell in range(start, min(start + 64, len(cells))):
                rows[cell, predictor] = block[predictor, cells[cell, 0], cells[cell, 1]]
    return rows


def predict_samples(dataset: xr.Dataset, ensemble: FittedModel, bands: BandSet) -> xr.Dataset:
    samples, predictors, window = Samples(dataset), ensemble.recipe.predictors, ensemble.final.window
    ensemble.require_resolution(samples.recipe.resolution, "The samples have")
    raw = samples.patches(predictors, window)
    needed = raw if ensemble.recipe.edge == "strict" else centre_cells(raw)[..., None, None]
    valid = np.asarray(find_complete(needed, predictors).all(axis=(1, 2)))
    to_model = way_to_model(ensemble, CRS.from_wkt(samples.recipe.crs))
    coordinates = np.column_stack(to_model.transform(*samples.places.T)) if to_model else samples.places

    def predict(committee: SeedEnsemble) -> np.ndarray:
        patches = Patches(raw, coordinates, np.flatnonzero(valid), committee.encoding, bands.hardware.device)
        return committee.engine.predict_patches(patches)

    variables = bands.variables(bands.compute(valid, predict, lambda: centre_cells(raw)[valid]), ["sample"])
    taken = {*variables, *target_coords(ensemble.recipe)}
    coords = {name: c.variable for name, c in dataset.coords.items() if c.dims == ("sample",) and name not in taken}
    return add_map_metadata(ensemble, xr.Dataset(variables, coords))


def way_to_model(ensemble: FittedModel, crs: CRS) -> Transformer | None:
    """From `crs` to that of the training points, if the model reads coordinates and the two differ."""
    own = CRS.from_wkt(ensemble.recipe.crs)
    return transformer(crs, own) if ensemble.final.learner.reads_coordinates and not own.equals(crs) else None
