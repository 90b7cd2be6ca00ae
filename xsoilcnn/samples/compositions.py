"""Compositions, such as texture, and their isometric log-ratios (Egozcue et al. 2003). Parts lie along `axis`."""

import numpy as np

TEXTURE = ("clay", "sand", "silt")
# The share that stands in for a part too small to be measured: one unit of a texture given in g/kg.
FLOOR = 1e-3


def balances(parts: int) -> np.ndarray:
    """The orthonormal (coordinate, part) basis in which coordinate i sets the first i + 1 parts against the next.

    >>> balances(3).round(3)
    array([[ 0.707, -0.707,  0.   ],
           [ 0.408,  0.408, -0.816]])
    """
    before = np.arange(1, parts)[:, None]
    return (np.tri(parts - 1, parts) - before * np.eye(parts - 1, parts, 1)) / np.sqrt(before * (before + 1))


def to_log_ratios(parts: np.ndarray, axis: int = -1, floor: float = FLOOR) -> np.ndarray:
    """One coordinate fewer than there are parts, whatever those sum to. NaN if one is NaN, or none is positive.

    A part below `floor` of the total, such as 0, is raised to that, which leaves the others' ratios as they were.

    >>> to_log_ratios(np.array([[20, 20, 20], [100, 0, 0]])).round(2) + 0
    array([[0.  , 0.  ],
           [4.88, 2.82]])
    """
    own = np.moveaxis(parts, axis, 0)
    total = np.maximum(own, 0).sum(axis=0)
    logs = np.maximum(own, np.where(total > 0, floor * total, np.nan))
    np.log(logs, out=logs)
    return np.moveaxis(np.einsum("cp,p...->c...", balances(len(own)), logs), 0, axis)


def to_centred(parts: np.ndarray) -> np.ndarray:
    """The log-ratios as one coordinate per part, along the last axis. Distances stay, and no order of parts matters."""
    return to_log_ratios(parts) @ balances(parts.shape[-1])


def from_log_ratios(coordinates: np.ndarray, axis: int = -1, total: float = 100.0) -> np.ndarray:
    """The positive parts that sum to `total`.

    >>> from_log_ratios(to_log_ratios(np.array([33, 33, 33.0]))).round(1)
    array([33.3, 33.3, 33.3])
    """
    own = np.moveaxis(coordinates, axis, 0)
    logs = np.einsum("cp,c...->p...", balances(len(own) + 1), own)
    parts = np.exp(logs - logs.max(axis=0))
    return np.moveaxis(total * parts / parts.sum(axis=0), 0, axis)
