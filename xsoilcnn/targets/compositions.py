"""Log-ratios of compositions, which are parts of a whole such as sand, silt and clay."""

import numpy as np

from xsoilcnn._core.compute import kernel

TEXTURE = ("clay", "sand", "silt")
# The share that stands in for a part too small to be measured: one unit of a texture given in g/kg.
MIN_SHARE = 1e-3


def balance_basis(n_parts: int) -> np.ndarray:
    """Return the orthonormal basis in which coordinate i sets the first i + 1 parts against the next.

    Its shape is (n_parts - 1, n_parts).

    >>> balance_basis(3).round(3)
    array([[ 0.707, -0.707,  0.   ],
           [ 0.408,  0.408, -0.816]])
    """
    n_before = np.arange(1, n_parts)[:, None]
    contrasts = np.tri(n_parts - 1, n_parts) - n_before * np.eye(n_parts - 1, n_parts, 1)
    return contrasts / np.sqrt(n_before * (n_before + 1))


def to_log_ratios(parts: np.ndarray, axis: int = -1, floor: float = MIN_SHARE) -> np.ndarray:
    """Convert parts with any sum to isometric log-ratios, of which there is one fewer along `axis`.

    A part below `floor` of the total, such as 0, is raised to that, which leaves the others' ratios as they were.
    The result is NaN if a part is NaN, or if none is positive.

    >>> to_log_ratios(np.array([[20, 20, 20], [100, 0, 0]])).round(2) + 0
    array([[0.  , 0.  ],
           [4.88, 2.82]])
    """
    by_part = np.moveaxis(parts, axis, 0)
    total = np.maximum(by_part, 0).sum(axis=0)
    smallest = np.where(total > 0, floor * total, np.nan)
    logs = np.maximum(by_part, smallest)
    np.log(logs, out=logs)
    coordinates = np.einsum("cp,p...->c...", balance_basis(len(by_part)), logs)
    return np.moveaxis(coordinates, 0, axis)


def from_log_ratios(coordinates: np.ndarray, axis: int = -1, total: float = 100.0) -> np.ndarray:
    """Convert isometric log-ratios to positive parts that sum to `total`.

    >>> from_log_ratios(to_log_ratios(np.array([33, 33, 33.0]))).round(1)
    array([33.3, 33.3, 33.3])
    """
    by_coordinate = np.moveaxis(coordinates, axis, 0)
    logs = np.einsum("cp,c...->p...", balance_basis(len(by_coordinate) + 1), by_coordinate)
    parts = np.exp(logs - logs.max(axis=0))
    return np.moveaxis(total * parts / parts.sum(axis=0), 0, axis)


def to_centred(parts: np.ndarray) -> np.ndarray:
    """Convert parts along the last axis to centred log-ratios, of which each part has one.

    Distances are those between isometric log-ratios, and the order of the parts does not matter.
    """
    return to_log_ratios(parts) @ balance_basis(parts.shape[-1])


@kernel
def percent_from_centred(outputs: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Convert the centred log-ratios in some `columns` of a model's outputs to parts that sum to 100.

    `outputs` has shape (n_seeds, n_rows, n_outputs), and the result (n_parts, n_seeds, n_rows).
    """
    n_seeds, n_rows, _ = outputs.shape
    percent = np.empty((len(columns), n_seeds, n_rows), np.float32)
    for seed in range(n_seeds):
        for row in range(n_rows):
            # Taking off the highest keeps exp from overflowing.
            highest = outputs[seed, row, columns[0]]
            for column in columns:
                highest = max(highest, outputs[seed, row, column])
            total = np.float32(0)
            for part, column in enumerate(columns):
                percent[part, seed, row] = np.exp(outputs[seed, row, column] - highest)
                total += percent[part, seed, row]
            for part in range(len(columns)):
                percent[part, seed, row] *= 100 / total
    return percent
