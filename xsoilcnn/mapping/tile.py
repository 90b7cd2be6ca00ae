"""Computing bands for one tile of a cube, or for samples. Lazy and stored maps both call `predict_tile`."""

import numpy as np
import xarray as xr
from affine import Affine
from numpy.lib.stride_tricks import sliding_window_view
from pyproj import CRS, Transformer

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.workers import reuse_freed_memory
from xsoilcnn.bands.axes import target_coords
from xsoilcnn.bands.band_set import BandSet, Needs, any_needs
from xsoilcnn.bands.catalogue import add_map_metadata
from xsoilcnn.cube.predictors import find_complete
from xsoilcnn.cube.tiles import centre_cells
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.geo.grid import transformer
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.recipe import Edge

# Neighbouring cells share cache lines, so a run of this many is copied from one predictor before the next.
CELLS_PER_RUN = 64


def predict_tile(block: np.ndarray, transform: Affine, *, bands: BandSet, edge: Edge) -> np.ndarray:
    """Compute `bands` for one tile.

    Parameters
    ----------
    block
        Raw values of shape (n_predictors, n_rows + 2 * halo, n_columns + 2 * halo), with the `required_halo`.
    transform
        The georeference of the tile without its halo.

    Returns
    -------
    ndarray of shape (n_planes, n_rows, n_columns)
    """
    reuse_freed_memory()
    halo = required_halo(bands, edge)
    is_complete = find_complete(block[None], bands.encoding.predictors)[0]
    if edge == "strict":
        is_valid = _has_complete_window(is_complete, 2 * halo + 1)
    else:
        n_rows, n_columns = is_complete.shape
        is_valid = is_complete[halo : n_rows - halo, halo : n_columns - halo]
    if bands.area:
        is_valid = is_valid & bands.area.cell_mask(transform, is_valid.shape)

    def predict(ensemble: SeedEnsemble) -> np.ndarray:
        channels = ensemble.encoding.encode(block[None])[0]
        return ensemble.engine.predict_tile(Tile(channels, is_valid, transform, bands.hardware, bands.to_model))

    def read_centres() -> np.ndarray:
        return _values_at_cells(np.ascontiguousarray(block), np.argwhere(is_valid) + halo)

    def locate() -> np.ndarray:
        return Tile(block, is_valid, transform, to_model=bands.to_model).coordinates

    return bands.compute(is_valid, predict, read_centres, locate)


def predict_samples(dataset: xr.Dataset, fitted: FittedModel, bands: BandSet) -> xr.Dataset:
    """Compute `bands` for each sample of a prepared `dataset`."""
    samples = Samples(dataset)
    predictors = fitted.recipe.predictors
    fitted.recipe.require_resolution(samples.recipe.resolution, "The samples have")
    raw_patches = samples.patches(predictors, fitted.final.window)
    required_cells = raw_patches if fitted.recipe.edge == "strict" else centre_cells(raw_patches)[..., None, None]
    is_valid = np.asarray(find_complete(required_cells, predictors).all(axis=(1, 2)))
    to_model = transformer_to_model(fitted, bands, CRS.from_wkt(samples.recipe.crs))
    coordinates = np.column_stack(to_model.transform(*samples.places.T)) if to_model else samples.places

    def predict(ensemble: SeedEnsemble) -> np.ndarray:
        patches = Patches(raw_patches, coordinates, np.flatnonzero(is_valid), ensemble.encoding, bands.hardware.device)
        return ensemble.engine.predict_patches(patches)

    def read_centres() -> np.ndarray:
        return centre_cells(raw_patches)[is_valid]

    def locate() -> np.ndarray:
        return coordinates[is_valid]

    planes = bands.compute(is_valid, predict, read_centres, locate)
    variables = bands.variables(planes, ["sample"])
    reserved_names = {*variables, *target_coords(fitted.recipe)}
    sample_coords = {
        name: coord.variable
        for name, coord in dataset.coords.items()
        if coord.dims == ("sample",) and name not in reserved_names
    }
    return add_map_metadata(fitted, xr.Dataset(variables, sample_coords))


def required_halo(bands: BandSet, edge: Edge) -> int:
    """Return half the model's largest window, or 0 if nothing that was asked for looks beyond a cell."""
    if bands.final and (edge == "strict" or bands.needs_members):
        return bands.final.window // 2
    return 0


def transformer_to_model(fitted: FittedModel, bands: BandSet, crs: CRS) -> Transformer | None:
    """Return the transformer from `crs` to that of training, if they differ and the model or a band reads places."""
    training_crs = CRS.from_wkt(fitted.recipe.crs)
    reads_places = fitted.final.learner.reads_coordinates or any_needs(bands.bands, Needs.PLACES)
    if reads_places and not training_crs.equals(crs):
        return transformer(crs, training_crs)
    return None


def _has_complete_window(is_complete: np.ndarray, window: int) -> np.ndarray:
    """Mark the cells whose whole window is complete. The result is smaller by ``window - 1`` along each axis."""
    for axis in (0, 1):
        is_complete = np.asarray(sliding_window_view(is_complete, window, axis).all(axis=-1))
    return is_complete


@kernel
def _values_at_cells(block: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return a table of shape (n_cells, n_predictors). NumPy's indexing would fetch a cache line for each value."""
    table = np.empty((len(cells), len(block)), block.dtype)
    for start in range(0, len(cells), CELLS_PER_RUN):
        for predictor in range(len(block)):
            for cell in range(start, min(start + CELLS_PER_RUN, len(cells))):
                table[cell, predictor] = block[predictor, cells[cell, 0], cells[cell, 1]]
    return table
