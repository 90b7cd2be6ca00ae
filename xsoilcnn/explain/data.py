"""The data that all tasks of an importance share, and the batch of rows that one task works on."""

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
from xsoilcnn.targets.kinds import TargetSet
from xsoilcnn.targets.scales import Transform
from xsoilcnn.targets.seed_statistics import ensemble_statistics

# Enough to keep a network's convolutions busy, and few enough to stay in the processor's cache.
VALUES_PER_BATCH = 2**21
MIN_ROWS_PER_BATCH = 8


@dataclass(frozen=True, eq=False)
class FoldData:
    """One ensemble and its rows, as positions in `ExplainData`.

    Attributes
    ----------
    rows
        The rows at which it is explained.
    train
        Those of its training rows that were loaded.
    """

    ensemble: SeedEnsemble
    rows: np.ndarray
    train: np.ndarray


@dataclass(frozen=True, eq=False)
class ExplainData(Caching):
    """Raw patches, and the ensembles that are explained at them.

    The explained rows come first, fold by fold. Training rows follow, as backgrounds or for refits.

    Attributes
    ----------
    observed
        The measured values in native units, of shape (n_loaded_rows, n_targets).
    groups
        Each row's group. A group stayed together when a learner split its training rows.
    folds
        The ensemble of each fold, or the final ensemble as the only fold. A map has one for each seed.
    target
        The position of the explained target.
    """

    source: PatchSource
    coordinates: np.ndarray
    observed: np.ndarray
    groups: np.ndarray
    folds: tuple[FoldData, ...]
    variables: Variables
    target_set: TargetSet
    target: int
    on_sphere: bool

    # Workers build their own inspectors.
    _caches_not_pickled = ("inspectors",)

    @property
    def transform(self) -> Transform:
        """The scale on which the explained target is modelled."""
        return self.target_set[self.target]

    @property
    def n_rows(self) -> int:
        """The number of explained rows."""
        return sum(len(fold.rows) for fold in self.folds)

    @property
    def window(self) -> int:
        """The side of a patch, in cells."""
        return self.source.window

    @property
    def centres(self) -> np.ndarray:
        """The raw values of the centre cells, of shape (n_loaded_rows, n_predictors)."""
        return self.source.centres

    @cached_property
    def inspectors(self) -> list[Inspector]:
        """An inspector of the explained target for each fold."""
        kind = self.target_set.kind_of(self.target)
        output = kind.outputs[kind.targets.index(self.target)]
        other_outputs = tuple(other for other in kind.outputs if other != output)
        inspectors = []
        for fold in self.folds:
            ensemble = fold.ensemble
            inspector = inspector_class(ensemble)(
                ensemble.learner,
                ensemble.members,
                ensemble.engine,
                ensemble.encoding,
                self.target_set.n_outputs,
                output,
                other_outputs,
            )
            inspectors.append(inspector)
        return inspectors

    def rows_per_batch(self, max_rows: int) -> int:
        """Return how many rows' patches fill a batch, up to `max_rows`."""
        values_per_row = self.window**2 * len(self.variables.encoding.channels)
        return int(np.clip(VALUES_PER_BATCH // values_per_row, MIN_ROWS_PER_BATCH, max_rows))

    def batch(self, fold: int, rows: np.ndarray) -> "Batch":
        """Return the patches of `rows`, encoded for the ensemble of `fold`."""
        cells = self.source.encode(self.folds[fold].ensemble.encoding, rows, self.window)
        return Batch(self, fold, cells, self.coordinates[rows], rows)

    def to_native(self, fold: int, modelled: np.ndarray) -> np.ndarray:
        """Convert a fold's predictions from the modelled scale to native units, and add their median.

        `modelled` has the shape (n_seeds, n_rows). The result is float32, of shape (1 + n_seeds, n_rows): first the
        median, then each seed.
        """
        clamp = self.folds[fold].ensemble.clamps[self.target]
        median = ensemble_statistics(modelled, self.transform, clamp)["median"]
        by_seed = self.transform.inverse(modelled, clamp)
        return np.vstack([median, by_seed]).astype(np.float32)

    def all_to_native(self, modelled: np.ndarray) -> np.ndarray:
        """Apply `to_native` to predictions of all explained rows, each with its own fold's limits."""
        return np.hstack([self.to_native(index, modelled[:, fold.rows]) for index, fold in enumerate(self.folds)])

    def map_median(self, fold: int, outputs: np.ndarray) -> np.ndarray:
        """Return the median that a map shows for `outputs` of shape (n_seeds, n_rows, n_outputs).

        Unlike `to_native`, it decodes all targets of a kind together, and so rescales a composition to 100.
        """
        by_target = self.target_set.decode(outputs, self.folds[fold].ensemble.clamps)
        return by_target[self.target]["median"]


@dataclass(frozen=True, eq=False)
class Batch:
    """A few encoded patches, which one fold's ensemble is explained at.

    Whatever is put in their place keeps their gaps and their coordinates. A coast belongs to the place: if it
    moved with a variable, a layer of noise would seem to matter.

    Attributes
    ----------
    cells
        The patches, of shape (n_rows, window, window, n_channels). A gap is exactly 0.
    rows
        Their positions in the shared data, or None for cells of a map.
    """

    data: ExplainData
    fold: int
    cells: np.ndarray
    coordinates: np.ndarray
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def inspector(self) -> Inspector:
        """The inspector of the fold's ensemble."""
        return self.data.inspectors[self.fold]

    @property
    def backgrounds(self) -> np.ndarray:
        """The fold's training rows that were loaded."""
        return self.data.folds[self.fold].train

    @cached_property
    def channel_variables(self) -> np.ndarray:
        """The position of each channel's variable."""
        return self.data.variables.channel_variables_in(self.inspector.encoding)

    @cached_property
    def condensed(self) -> np.ndarray:
        """The values of `cells` that the ensemble reads, as `Inspector.condensed` returns them."""
        return self.inspector.condensed(self.cells)

    def channels_of(self, variable: int) -> np.ndarray:
        """Return the positions of a variable's channels."""
        return np.flatnonzero(self.channel_variables == variable)

    def donor_patches(self, donors: np.ndarray | None) -> np.ndarray:
        """Return the patches of the rows `donors`, with this batch's gaps.

        There is a donor for each row, or one for all. For None, the patches are flat at the training mean.
        """
        if donors is None:
            return with_gaps_of(self.cells, np.float32(0))
        data = self.data
        patches = Patches(data.source, data.coordinates, donors, self.inspector.encoding)
        return _move_gaps_to_donors(self.cells, patches.take(slice(None), data.window))

    def uniform(self, seed: Sequence[int], *shape: int) -> np.ndarray:
        """Draw uniform random numbers of shape (n_rows, *shape).

        All cells of a map share one draw, of shape (1, *shape), so that no tiling can change a value.
        """
        if self.rows is None:
            return np.random.default_rng([*seed, self.fold]).random((1, *shape))
        return np.random.default_rng([*seed, self.fold, self.rows[0]]).random((len(self), *shape))


def inspector_class(ensemble: SeedEnsemble) -> type[Inspector]:
    """Return the family's own kind of inspector, or the general one if it has none."""
    return ensemble.learner.inspector() or Inspector


def with_gaps_of(cells: np.ndarray, values: np.ndarray | np.float32) -> np.ndarray:
    """Return `values` as float32, exactly 0 where `cells` have a gap and nowhere else."""
    nonzero_values = np.where(values == 0, ALMOST_ZERO, values)
    return np.where(cells == 0, 0, nonzero_values).astype(np.float32, copy=False)


@kernel
def _move_gaps_to_donors(cells: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """Return `donors` with the gaps of `cells`. A donor's own gaps take the value of its centre, which has none."""
    result = np.empty_like(cells)
    middle = cells.shape[1] // 2
    for row in range(len(cells)):
        donor = donors[row % len(donors)]
        for y in range(cells.shape[1]):
            for x in range(cells.shape[2]):
                for channel in range(cells.shape[3]):
                    value = donor[y, x, channel] if donor[y, x, channel] != 0 else donor[middle, middle, channel]
                    result[row, y, x, channel] = value if cells[row, y, x, channel] != 0 else 0
    return result
