"""The one tile function: a NumPy block with its halo in, the requested bands out."""

import numpy as np
from affine import Affine
from numpy.lib.stride_tricks import sliding_window_view

from xsoilcnn._allocator import reuse_freed_memory
from xsoilcnn._kernel import kernel
from xsoilcnn.cube.predictors import find_complete
from xsoilcnn.learners.protocol import Tile
from xsoilcnn.samples.recipe import Edge
from xsoilcnn.training.bands import BandSet
from xsoilcnn.training.ensemble import Committee


def halo_for(bands: BandSet, edge: Edge) -> int:
    """Half the largest window, unless nothing asked for looks beyond a cell."""
    return bands.final.window // 2 if bands.final and (edge == "strict" or bands.needs_members) else 0


def predict_tile(block: np.ndarray, transform: Affine, *, bands: BandSet, edge: Edge) -> np.ndarray:
    """Turn raw (predictor, y, x) values, with a halo of `halo_for`, into (plane, y, x) without it."""
    reuse_freed_memory()
    halo = halo_for(bands, edge)
    inside = np.s_[..., halo : block.shape[1] - halo, halo : block.shape[2] - halo]
    complete = find_complete(block[None], bands.dissimilarity.encoding.predictors)[0]
    valid = complete[inside]
    if edge == "strict":
        for axis in (0, 1):
            valid = complete = sliding_window_view(complete, 2 * halo + 1, axis).all(axis=-1)
    if bands.area:
        valid = valid & bands.area.cells(transform, valid.shape)

    def predict(committee: Committee) -> np.ndarray:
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
