"""The one way from raw values to zones, for the fitted sites, new sites and tiles alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xsoilcnn.zones.features import Features
from xsoilcnn.zones.gaps import Gaps
from xsoilcnn.zones.mixture import Membership, Mixture
from xsoilcnn.zones.units import Units

# Cells at a time, so that every step between them stays in the processor's cache.
SLAB = 16_384
WITNESSES = 1000


@dataclass(frozen=True, eq=False)
class Classifier:
    """All that a map needs of a zoning, and none of its sites. Values are (column, row)."""

    gaps: Gaps
    units: Units
    features: Features
    mixture: Mixture

    @property
    def columns(self) -> Sequence[str]:
        return self.features.columns

    def converted(self, values: np.ndarray, convert: bool | None) -> np.ndarray:
        """Raw values in the units of the fit, with NaN for gaps."""
        values = self.gaps.masked(values)
        return values / self.units.divisors(values, convert)

    def membership(self, converted: np.ndarray) -> Membership:
        return self.mixture.membership(self.features(converted))

    def planes(self, block: np.ndarray, convert: bool | None) -> np.ndarray:
        """The float32 zone, uncertainty and posteriors of a (column, y, x) block."""
        values = self.gaps.masked(block.reshape(len(block), -1))
        planes = np.full((2 + self.mixture.n_components, values.shape[1]), np.nan, np.float32)
        complete = ~np.isnan(values).any(axis=0)
        if len(cells := np.flatnonzero(complete)):
            divisors = self.units.divisors(values[:, cells[:: len(cells) // WITNESSES + 1]], convert)
            for start in range(cells[0], cells[-1] + 1, SLAB):
                if complete[slab := slice(start, start + SLAB)].any():
                    own = self.membership(values[:, slab] / divisors)
                    planes[0, slab], planes[1, slab] = own.component + 1, 1 - own.certainty
                    planes[2:, slab] = own.posterior
        return planes.reshape(-1, *block.shape[1:])
