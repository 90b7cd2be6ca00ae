"""Recognise mixtures that fit the rounding of the data, and not the soil.

SoilGrids gives pH in steps of 0.1, and a whole district may have six values. Thin components that each sit on one of
them beat every honest model by thousands in BIC, without ever being singular to machine precision.
"""

from collections.abc import Iterable

import numpy as np

from xsoilcnn.mixtures.mixture import Mixture

# Values that differ by less than this share of a standard deviation are tied. Arithmetic parts equal values, such as
# the textures 20/40/40 and 19/38/38.
TIE_TOLERANCE = 1e-6


def rounding_covariance(columns: np.ndarray, groups: Iterable[list[int]] = ()) -> np.ndarray:
    """Return the least covariance that rounded values can resolve.

    A normal density with less variance than step² / 2π gives one recorded value a probability above 1.

    Parameters
    ----------
    columns : ndarray of shape (n_features, n_rows)
    groups : iterable of list of int
        Features that were rounded together, as are the log-ratios of a texture that was judged by hand.

    Returns
    -------
    ndarray of shape (n_features, n_features)
        A diagonal matrix, with 0 for a feature that has few ties.
    """
    steps = np.array([_rounding_step(column[None]) for column in columns])
    for group in groups:
        steps[group] = np.maximum(steps[group], _rounding_step(columns[group]))
    return np.diag(np.minimum(steps**2 / (2 * np.pi), columns.var(axis=1) / 4))


def is_thinner_than_rounding(mixture: Mixture, rounding: np.ndarray) -> bool:
    """Return whether one of several components has, in some direction, less variance than `rounding`."""
    if mixture.n_components == 1 or not rounding.any():
        return False
    sd = np.sqrt(np.einsum("kii->ki", mixture.covariances))
    excess = (mixture.covariances - rounding) / sd[:, :, None] / sd[:, None, :]
    return bool(np.linalg.eigvalsh(excess).min() < 0)


def _rounding_step(columns: np.ndarray) -> float:
    """Return the median distance from a row's value to the next value. It is 0 for a value that no other row shares."""
    from scipy.spatial import KDTree

    resolution = TIE_TOLERANCE * columns.std(axis=1).max()
    if resolution == 0:
        resolution = 1.0
    snapped = np.rint(columns.T / resolution) * resolution
    distinct, n_repeats = np.unique(snapped, axis=0, return_counts=True)
    is_binary = len(distinct) <= 2  # Two values are classes, and no rounded measurement.
    is_mostly_untied = 2 * np.sum(n_repeats == 1) > n_repeats.sum()
    if is_binary or is_mostly_untied:
        return 0.0
    distances, _ = KDTree(distinct).query(distinct, 2)
    steps = np.where(n_repeats > 1, distances[:, 1], 0)
    return float(np.median(np.repeat(steps, n_repeats)))
