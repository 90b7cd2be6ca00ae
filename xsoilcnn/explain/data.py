"""What the tasks of an importance share, and the few rows that one of them holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.workers import Caching
from xsoilcnn.cube.encoding import ALMOST_ZERO
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.explain.variables import Variables
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.samples.patch_source import PatchSource
from xsoilcnn.targets.transforms import Transform, Transforms
from xsoilcnn.uncertainty.statistics import ensemble_statistics, target_statistics

# Enough rows to keep a network's convolutions busy, and few enough to stay in the processor's cache.
VALUES_PER_BATCH = 2**21


@dataclass(frozen=True, eq=False)
class FoldData:
    """A committee, the `rows` at which it is explained, and those of its training rows that were loaded."""

    committee: SeedEnsemble
    rows: np.ndarray
    train: np.ndarray


@dataclass(frozen=True, eq=False)
class ExplainData(Caching):
    """Raw patches, and the committees that are explained: the final one, or each fold's.

    The explained rows come first, part by part. Training rows follow, as backgrounds or for refits.

    Attributes
    ----------
    observed
        (row, target) in native units.
    groups
        The rows that stayed together when a learner split its training rows.
    """

    source: PatchSource
    coordinates: np.ndarray
    observed: np.ndarray
    groups: np.ndarray
    parts: tuple[FoldData, ...]
    variables: Variables
    transforms: Transforms
    target: int
    on_sphere: bool

    # Workers build their own inspectors.
    _caches_not_pickled = ("inspectors",)

    @property
    def transform(self) -> Transform:
        return self.transforms[self.target]

    @property
    def n_rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def window(self) -> int:
        return self.source.window

    @property
    def centres(self) -> np.ndarray:
        """Raw (row, predictor) values."""
        return self.source.centres

    def rows_per_batch(self, most: int) -> int:
        return int(np.clip(VALUES_PER_BATCH // (self.window**2 * len(self.variables.owner)), 8, most))

    def native(self, part: int, members: np.ndarray) -> np.ndarray:
        """From (member, row) on the modelled scale to float32 (1 + member, row): their median, then each member."""
        clamp = self.parts[part].committee.clamps[self.target]
        median = ensemble_statistics(members, self.transform, clamp)["median"]
        return np.vstack([median, self.transform.inverse(members, clamp)]).astype(np.float32)

    def mapped(self, part: int, outputs: np.ndarray) -> np.ndarray:
        """The map's median of (member, row, target) `outputs`. Unlike `native`, it rescales a composition to 100."""
        return target_statistics(outputs, self.transforms, self.parts[part].committee.clamps)[self.target]["median"]

    def all_native(self, members: np.ndarray) -> np.ndarray:
        """`native` for all explained rows."""
        return np.hstack([self.native(index, members[:, part.rows]) for index, part in enumerate(self.parts)])

    def batch(self, part: int, rows: np.ndarray) -> "Batch":
        cells = self.source.encode(self.parts[part].committee.encoding, rows, self.window)
        return Batch(self, part, cells, self.coordinates[rows], rows)

    @cached_property
    def inspectors(self) -> list[Inspector]:
        others = tuple(other for other in self.transforms.parts_with(self.target) if other != self.target)
        return [
            inspector_of(own)(own.learner, own.members, own.engine, own.encoding, len(own.clamps), self.target, others)
            for own in (part.committee for part in self.parts)
        ]


def inspector_of(committee: SeedEnsemble) -> type[Inspector]:
    return committee.learner.inspector() or Inspector


@dataclass(frozen=True, eq=False)
class Batch:
    """Encoded (row, y, x, channel) `cells` that one part explains. Cells of a map have no `rows`.

    Whatever is put in their place keeps their gaps and their coordinates. A coast belongs to the place, and if it
    travelled with a variable, a layer of noise would seem to matter.
    """

    study: ExplainData
    part: int
    cells: np.ndarray
    coordinates: np.ndarray
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def inspector(self) -> Inspector:
        return self.study.inspectors[self.part]

    @property
    def backgrounds(self) -> np.ndarray:
        return self.study.parts[self.part].train

    @cached_property
    def owner(self) -> np.ndarray:
        """Each channel's variable."""
        return self.study.variables.owners_in(self.inspector.encoding)

    @cached_property
    def condensed(self) -> np.ndarray:
        return self.inspector.condensed(self.cells)

    def channels_of(self, variable: int) -> np.ndarray:
        return np.flatnonzero(self.owner == variable)

    def donated(self, donors: np.ndarray | None) -> np.ndarray:
        """The patches of the study's rows `donors`, one for each row or one for all; for None, the training mean."""
        if donors is None:
            return with_gaps_of(self.cells, np.float32(0))
        patches = Patches(self.study.source, self.study.coordinates, donors, self.inspector.encoding)
        return _laid_over(self.cells, patches.take(slice(None), self.study.window))

    def uniform(self, seed: Sequence[int], *shape: int) -> np.ndarray:
        """Random (row, *shape) numbers. Cells of a map share one line, so that no tiling can change a value."""
        if self.rows is None:
            return np.random.default_rng([*seed, self.part]).random((1, *shape))
        return np.random.default_rng([*seed, self.part, self.rows[0]]).random((len(self), *shape))


def with_gaps_of(cells: np.ndarray, values: np.ndarray | np.float32) -> np.ndarray:
    """`values`, exactly 0 where `cells` were filled and nowhere else."""
    return np.where(cells == 0, 0, np.where(values == 0, ALMOST_ZERO, values)).astype(np.float32, copy=False)


@kernel
def _laid_over(cells: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """`donors` with the gaps of `cells`. Their own gaps take the value of their centre, which always has one."""
    result, middle = np.empty_like(cells), cells.shape[1] // 2
    for n in range(len(cells)):
        donor = donors[n % len(donors)]
        for y in range(cells.shape[1]):
            for x in range(cells.shape[2]):
                for c in range(cells.shape[3]):
                    value = donor[y, x, c] if donor[y, x, c] != 0 else donor[middle, middle, c]
                    result[n, y, x, c] = value if cells[n, y, x, c] != 0 else 0
    return result
