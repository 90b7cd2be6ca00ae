"""Permutation importance, and the replacing of any part of a patch, on which context importance also runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from xsoilcnn._core.checks import as_integer, require_choice
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.explain.blocks import Strata, derangement
from xsoilcnn.explain.data import Batch
from xsoilcnn.explain.results import Importance, sort_by_importance
from xsoilcnn.explain.runner import ImportanceRunner
from xsoilcnn.explain.scoring import Scored
from xsoilcnn.learners.inspector import Change

Fill = Literal["donor", "mean"]
# It takes a batch and its donors' patches, and yields each variant's predictions, of shape (n_seeds, n_rows).
PredictVariants = Callable[[Batch, np.ndarray], Iterable[np.ndarray]]

# The user is warned if a larger share of the rows has no donor.
MAX_UNCHANGED_SHARE = 0.2


class Region(NamedTuple):
    """A part of a patch.

    Attributes
    ----------
    variable
        The position of a variable, or None for all.
    cells
        A mask of shape (window, window), or None for all cells.
    """

    variable: int | None = None
    cells: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class Permutation(Scored):
    """Measure how much the model relies on each variable, by permuting it between rows.

    Each row takes the variable's whole patch from another row, its donor. The importance is the score that is lost.

    Parameters
    ----------
    max_rows : int or None, default 4000
        The most rows to score. From more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        The seed of every random draw, such as of rows and of bootstrap replicates.
    metric : {"ccc", "rmse", "mae"}, default "ccc"
        The importance is the CCC that is lost, or the RMSE or MAE that is gained.
    scale : {"native", "modelled"}, default "native"
        Whether to score in the target's own units, or on the scale that it is modelled on.
    draws : int, default 5
        The number of permutations. In none does a row keep its own patch, and all variables meet the same ones.
    within : float, str or array-like of shape (n_samples,), optional
        Take each donor from the row's own stratum, which asks what is added beyond the place or the class. Give a
        block's side in the CRS's units, a column of the points, a categorical predictor, or a label for each sample.
    fill : {"donor", "mean"}, default "donor"
        "mean" writes the training mean instead of a donor's values. That makes a landscape which may not exist.
    """

    name = "Permutation"

    draws: int = 5
    within: Strata | None = None
    fill: Fill = "donor"

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer("draws", self.draws)
        require_choice("fill", self.fill, get_args(Fill))
        if self.fill == "mean" and self.within is not None:
            raise ValueError("fill='mean' takes no donors, so within= has nothing to choose. Leave one of them out.")

    def measure(self, runner: ImportanceRunner) -> Importance:
        names = runner.data.variables.names
        regions = [Region(variable) for variable in range(len(names))]
        changed = self._predict(runner, partial(predict_with_regions_hidden, regions))
        table, _ = self._score_variants(runner, names, changed, runner.native)
        fields = runner.result_fields(self._describe_quantity(runner), **self._facts(runner))
        return Importance(sort_by_importance(table), **fields)

    def _predict(self, runner: ImportanceRunner, predict_variants: PredictVariants) -> np.ndarray:
        """Return native predictions of all rows, of shape (n_variants, n_draws, 1 + n_seeds, n_rows)."""
        job = partial(_predict_batch, predict_variants, self._draw_donors(runner))
        return np.concatenate(runner.map_batches(job, self.name), axis=-1)

    def _draw_donors(self, runner: ImportanceRunner) -> Sequence[np.ndarray | None]:
        """Return every row's donor for each draw, or a single None for the training mean.

        Donors come from all explained rows. A fold's own lie close together, and would understate a regional trend.
        """
        if self.fill == "mean":
            return [None]
        rows = np.arange(runner.data.n_rows)
        strata = np.zeros_like(rows) if self.within is None else runner.number_strata(self.within, "within")
        rng = np.random.default_rng(self.random_state)
        donors_by_draw = [derangement(strata, rng) for _ in range(self.draws)]

        unchanged_share = np.mean(donors_by_draw[0] == rows)
        if unchanged_share == 1:
            raise ValueError("No two rows share a stratum of within=, so none can be changed. Use larger strata.")
        if unchanged_share > MAX_UNCHANGED_SHARE:
            warn_user(
                f"{unchanged_share:.0%} of the rows are alone in their stratum or have no label. They stay unchanged, "
                "which lowers every importance. Use larger strata."
            )
        return donors_by_draw

    def _facts(self, runner: ImportanceRunner) -> dict[str, str]:
        """Return this method's lines of the result's summary."""
        if self.fill == "mean":
            replacement = "the training mean"
        elif self.within is None:
            replacement = f"another row, in {self.draws} draws"
        else:
            stratum = self.within if isinstance(self.within, str) else "stratum"
            replacement = f"another row of the same {stratum}, in {self.draws} draws"
        return {"Replaced by": replacement, "Unchanged": self._describe_baseline(runner, runner.native)}


def predict_with_regions_hidden(
    regions: Sequence[Region], batch: Batch, donor_patches: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the batch's predictions with each region in turn taken from the donors."""
    changes = (_replace_region(region, batch, donor_patches) for region in regions)
    return batch.inspector.predict_changed(batch.cells, batch.coordinates, changes)


def _replace_region(region: Region, batch: Batch, donor_patches: np.ndarray) -> Change:
    """Return the region's channels, and their values with the donors' in the region's cells."""
    if region.variable is None:
        channels = np.arange(batch.cells.shape[-1])
        donor_values = donor_patches
    else:
        channels = batch.channels_of(region.variable)
        donor_values = donor_patches.take(channels, axis=-1)
    if region.cells is None:
        return channels, donor_values
    row_values = batch.cells if region.variable is None else batch.cells.take(channels, axis=-1)
    is_replaced = region.cells[..., None].repeat(len(channels), axis=-1)
    return channels, np.where(is_replaced, donor_values, row_values)


def _predict_batch(
    predict_variants: PredictVariants, donors_by_draw: Sequence[np.ndarray | None], batch: Batch
) -> np.ndarray:
    """Return native predictions of one batch, of shape (n_variants, n_draws, 1 + n_seeds, n_rows)."""
    by_draw = []
    for donors in donors_by_draw:
        batch_donors = None if donors is None else donors[batch.rows]
        variants = predict_variants(batch, batch.donor_patches(batch_donors))
        by_draw.append([batch.data.to_native(batch.fold, modelled) for modelled in variants])
    return np.array(by_draw).swapaxes(0, 1)
