"""Mixtures that fit the rounding of the data, and not the soil.

SoilGrids gives pH in steps of 0.1, and a whole district may have six values. Thin components that each sit on one of
them beat every honest model by thousands in BIC, without ever being singular to machine precision.
"""

from collections.abc import Iterable

import numpy as np

from xsoilcnn.zones.mixture import Mixture


def rounding_covariance(columns: np.ndarray, groups: Iterable[list[int]] = ()) -> np.ndarray:
    """The least covariance that (feature, row) values can resolve. It is 0 for a feature with few ties.

    A normal density with less variance than step² / 2π gives one recorded value a probability above 1. The features of
    each of `groups` were rounded together, as are the log-ratios of a texture that was judged by hand.
    """
    steps = np.array([_step(column[None]) for column in columns])
    for group in groups:
        steps[group] = np.maximum(steps[group], _step(columns[group]))
    return np.diag(np.minimum(steps**2 / (2 * np.pi), columns.var(axis=1) / 4))


def fits_rounding(mixture: Mixture, rounding: np.ndarray) -> bool:
    """Whether a component is thinner than `rounding` in some direction."""
    if mixture.n_components == 1 or not rounding.any():
        return False
    sizes = np.sqrt(np.einsum("kii->ki", mixture.covariances))
    spare = (mixture.covariances - rounding) / sizes[:, :, None] / sizes[:, None, :]
    return bool(np.linalg.eigvalsh(spare).min() < 0)


def _step(columns: np.ndarray) -> float:
    """The distance from the typical row's value to the next, if other rows share it. Two values are classes."""
    from scipy.spatial import KDTree

    # Arithmetic parts equal values: 20/40/40 and 19/38/38 are one texture.
    grain = 1e-6 * columns.std(axis=1).max() or 1.0
    distinct, counts = np.unique(np.rint(columns.T / grain) * grain, axis=0, return_counts=True)
    if len(distinct) <= 2 or 2 * np.sum(counts == 1) > counts.sum():
        return 0.0
    steps = np.where(counts > 1, KDTree(distinct).query(distinct, 2)[0][:, 1], 0)
    return float(np.median(np.repeat(steps, counts)))
