"""Random changes to training patches that should not change the prediction."""

import numpy as np

from xsoilcnn._kernel import kernel


def augment(patches: np.ndarray, rng: np.random.Generator, turn: bool, masked_share: float) -> np.ndarray:
    """Turn and mirror (n, y, x, channel) patches, and blank the far side of a line in some.

    Profiles seldom lie at a coast or at the raster's edge, where the map fills in missing context.
    Without blanked patches to learn from, the network reads that fill as real, average ground.
    """
    n, window = patches.shape[:2]
    symmetries = rng.integers(0, 8 if turn else 1, size=(len(patches),))
    angles = rng.uniform(0, 2 * np.pi, n)
    distances = np.where(rng.random(n) < masked_share, rng.uniform(0, window // 2, n), np.inf)
    return _rearrange(patches, symmetries, np.column_stack([np.cos(angles), np.sin(angles), distances]))


@kernel
def _rearrange(patches: np.ndarray, symmetries: np.ndarray, lines: np.ndarray) -> np.ndarray:
    result = np.zeros_like(patches)
    last = patches.shape[1] - 1
    for n in range(len(patches)):
        for y in range(last + 1):
            for x in range(last + 1):
                if (y - last // 2) * lines[n, 0] + (x - last // 2) * lines[n, 1] <= lines[n, 2]:
                    row, column = (x, y) if symmetries[n] & 4 else (y, x)
                    row = last - row if symmetries[n] & 2 else row
                    column = last - column if symmetries[n] & 1 else column
                    for c in range(patches.shape[3]):
                        result[n, y, x, c] = patches[n, row, column, c]
    return result
