"""The one tile function: a NumPy block with its halo in, the requested bands out."""

from collections.abc import Sequence

import numpy as np
from affine import Affine
from numpy.lib.stride_tricks import sliding_window_view

from xsoilcnn.cube.predictors import find_complete
from xsoilcnn.learners.protocol import Tile
from xsoilcnn.samples.recipe import Edge
from xsoilcnn.training.bands import Band, compute_bands
from xsoilcnn.training.ensemble import Ensemble


def halo_for(ensemble: Ensemble, bands: Sequence[Band], edge: Edge) -> int:
    """Half the largest window, unless nothing asked for looks beyond a cell."""
    return ensemble.window // 2 if edge == "strict" or any(band.per_target for band in bands) else 0


def predict_tile(
    block: np.ndarray, transform: Affine, *, ensemble: Ensemble, bands: Sequence[Band], edge: Edge
) -> np.ndarray:
    """Turn raw (predictor, y, x) values, with a halo of `halo_for`, into (plane, y, x) without it."""
    halo = halo_for(ensemble, bands, edge)
    inside = np.s_[..., halo : block.shape[1] - halo, halo : block.shape[2] - halo]
    complete = find_complete(block[None], ensemble.encoding.predictors)[0]
    valid = complete[inside]
    if edge == "strict":
        for axis in (0, 1):
            valid = complete = sliding_window_view(complete, 2 * halo + 1, axis).all(axis=-1)
    return compute_bands(
        ensemble,
        bands,
        valid,
        predict=lambda: ensemble.engine.predict_tile(Tile(ensemble.encoding.encode(block[None])[0], valid, transform)),
        centres=lambda: block[inside][:, valid].T,
    )
