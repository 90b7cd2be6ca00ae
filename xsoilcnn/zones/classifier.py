"""The one way from raw values to zones, for the fitted sites, new sites and a cube's tiles alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xsoilcnn.mixtures.mixture import Membership, Mixture
from xsoilcnn.zones.features import Features
from xsoilcnn.zones.gaps import Gaps
from xsoilcnn.zones.soilgrids_units import Units

# A tile is classified in batches of so many cells, so that every step stays in the processor's cache.
BATCH_CELLS = 16_384
# A tile's units are judged from at most so many of its cells.
MAX_UNIT_SAMPLE_CELLS = 1000

# The planes of a classified tile. The posteriors follow these two.
ZONE_PLANE = 0
UNCERTAINTY_PLANE = 1
FIRST_POSTERIOR_PLANE = 2


@dataclass(frozen=True, eq=False)
class Classifier:
    """The four fitted steps of a zoning, in the order that they are applied.

    It is all that a map needs, and holds none of the sites. The fields' names are keys of the zones file.
    """

    gaps: Gaps
    units: Units
    features: Features
    mixture: Mixture

    @property
    def columns(self) -> Sequence[str]:
        """The names of the columns that are zoned."""
        return self.features.columns

    @property
    def n_planes(self) -> int:
        """The number of planes that `classify_tile` returns."""
        return FIRST_POSTERIOR_PLANE + self.mixture.n_components

    def converted(self, values: np.ndarray, convert: bool | None) -> np.ndarray:
        """Return raw values, of shape (n_columns, n_rows), in the units of the fit and with NaN for gaps."""
        values = self.gaps.mask(values)
        return values / self.units.divisors(values, convert)

    def membership(self, values: np.ndarray) -> Membership:
        """Classify values that are already masked and converted."""
        return self.mixture.membership(self.features(values))

    def classify_tile(self, tile: np.ndarray, convert: bool | None) -> np.ndarray:
        """Classify raw values of shape (n_columns, height, width), into float32 of shape (n_planes, height, width)."""
        n_columns, height, width = tile.shape
        values = self.gaps.mask(tile.reshape(n_columns, -1))
        planes = np.full((self.n_planes, height * width), np.nan, np.float32)
        is_complete = ~np.isnan(values).any(axis=0)
        complete_cells = np.flatnonzero(is_complete)
        if len(complete_cells):
            stride = len(complete_cells) // MAX_UNIT_SAMPLE_CELLS + 1
            divisors = self.units.divisors(values[:, complete_cells[::stride]], convert)
            for start in range(complete_cells[0], complete_cells[-1] + 1, BATCH_CELLS):
                batch = slice(start, start + BATCH_CELLS)
                if not is_complete[batch].any():
                    continue
                membership = self.membership(values[:, batch] / divisors)
                planes[ZONE_PLANE, batch] = membership.component + 1
                planes[UNCERTAINTY_PLANE, batch] = 1 - membership.max_posterior
                planes[FIRST_POSTERIOR_PLANE:, batch] = membership.posterior
        return planes.reshape(self.n_planes, height, width)
