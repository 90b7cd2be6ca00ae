"""Permutation importance, and the hiding of any cells and channels, on which context importance also runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from xsoilcnn._core.checks import as_integer, require_choice
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.explain.blocks import Strata, derangement
from xsoilcnn.explain.data import Batch, ExplainData, with_gaps_of
from xsoilcnn.explain.results import Importance, ranked
from xsoilcnn.explain.runner import ImportanceRunner
from xsoilcnn.explain.scoring import Scored
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.inspector import Change

# Another row's neighbourhood, moved to fit a row's own centre cell.
#
# Layers are smooth, so a donor's ring round a row's centre makes a step that no landscape has. A model that reads
# slopes and contrasts fails there, even if the centre alone holds all that it knows.


MAX_ROWS = 400


class Continuation(NamedTuple):
    """The (y, x, channel) `slopes` of each cell on the centre, and each channel's range."""

    slopes: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, study: ExplainData, encoding: Encoding) -> "Continuation":
        rows, middle = np.arange(0, study.n_rows, -(-study.n_rows // MAX_ROWS)), study.window // 2
        patches = Patches(study.source, study.coordinates, rows, encoding)
        mean = patches.take(slice(None), 1).mean(axis=0)
        products, squares = np.zeros((2, study.window, study.window, patches.n_channels))
        extremes = []
        for cells in patches.batches(study.window):
            centres = (cells[:, None, None, middle, middle] - mean) * (cells != 0)
            products += ((cells - mean) * centres).sum(axis=0)
            squares += (centres**2).sum(axis=0)
            extremes += [cells.min(axis=(0, 1, 2)), cells.max(axis=(0, 1, 2))]
        slopes = (products / np.where(squares > 0, squares, 1)).clip(0, 1).astype(np.float32)
        return cls(slopes, np.min(extremes, axis=0), np.max(extremes, axis=0))

    def fitted(self, donated: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """What the centres of `cells` imply, plus whatever of `donated` its own centres do not imply."""
        middle = cells.shape[1] // 2
        moved = donated + self.slopes * (cells[:, middle, middle] - donated[:, middle, middle])[:, None, None]
        return with_gaps_of(cells, moved.clip(self.low, self.high, out=moved))


Fill = Literal["donor", "mean"]
# From a batch and the patches that may replace its own, to the (member, row) predictions of each variant.
Variants = Callable[[Batch, np.ndarray], Iterable[np.ndarray]]

MAX_UNCHANGED = 0.2


class Region(NamedTuple):
    """Part of a patch: one variable or all, in some (y, x) cells or all."""

    variable: int | None = None
    cells: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class Permutation(Scored):
    """How much does the model rely on a variable? Each row takes that variable's whole patch from another row.

    Parameters
    ----------
    draws
        The number of permutations. In none does a row keep its own patch, and all variables meet the same ones.
    within
        Take the donor from the same stratum, which asks what a variable adds beyond the place or the class.
        It is a block's side in the CRS's units, a column of the points, a categorical predictor, or a label per sample.
    fill
        "mean" writes the training mean instead. That is a landscape which may not exist.
    **common
        `metric`, `scale`, `max_rows` and `random_state`, as in `Scored` and `Method`.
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

    def measure(self, inquiry: ImportanceRunner) -> Importance:
        names = inquiry.study.variables.names
        changed = self.predict(inquiry, hiding([Region(variable) for variable in range(len(names))]))
        table = self.losses(inquiry, names, changed, inquiry.native)[0]
        return Importance(ranked(table), **inquiry.described(self.quantity(inquiry), **self.facts(inquiry)))

    def predict(self, inquiry: ImportanceRunner, variants: Variants) -> np.ndarray:
        """Native (variant, draw, 1 + member, row) predictions."""
        return np.concatenate(inquiry.over_rows(partial(_predict, variants, self._donors(inquiry)), self.name), axis=-1)

    def facts(self, inquiry: ImportanceRunner) -> dict[str, str]:
        strata = f"the same {self.within}" if isinstance(self.within, str) else "the same stratum"
        drawn = f"another row{'' if self.within is None else f' of {strata}'}, in {self.draws} draws"
        return {
            "Replaced by": "the training mean" if self.fill == "mean" else drawn,
            "Unchanged": self.unchanged(inquiry, inquiry.native),
        }

    def _donors(self, inquiry: ImportanceRunner) -> Sequence[np.ndarray | None]:
        """They come from all explained rows. A fold's own lie close together, and would understate a regional trend."""
        if self.fill == "mean":
            return [None]
        rng, rows = np.random.default_rng(self.random_state), np.arange(inquiry.study.n_rows)
        strata = np.zeros_like(rows) if self.within is None else inquiry.strata(self.within, "within")
        donors = [derangement(strata, rng) for _ in range(self.draws)]
        if (unchanged := np.mean(donors[0] == rows)) == 1:
            raise ValueError("No two rows share a stratum of within=, so none can be changed. Use larger strata.")
        if unchanged > MAX_UNCHANGED:
            warn_user(
                f"{unchanged:.0%} of the rows are alone in their stratum or have no label. They stay unchanged, "
                "which lowers every importance. Use larger strata."
            )
        return donors


def hiding(regions: Sequence[Region]) -> Variants:
    """One variant for each region, in which the donor shows through."""
    return partial(_hide, regions)


def _hide(regions: Sequence[Region], batch: Batch, donated: np.ndarray) -> Iterator[np.ndarray]:
    def change(region: Region) -> Change:
        channels = np.arange(len(batch.owner)) if region.variable is None else batch.channels_of(region.variable)
        if region.cells is None:
            return channels, donated.take(channels, axis=-1)
        own, other = (one if region.variable is None else one.take(channels, axis=-1) for one in (batch.cells, donated))
        return channels, np.where(region.cells[..., None].repeat(len(channels), axis=-1), other, own)

    return batch.inspector.predict_changed(batch.cells, batch.coordinates, map(change, regions))


def _predict(variants: Variants, donors: Sequence[np.ndarray | None], batch: Batch) -> np.ndarray:
    by_draw = (variants(batch, batch.donated(None if own is None else own[batch.rows])) for own in donors)
    return np.array([[batch.study.native(batch.part, one) for one in draw] for draw in by_draw]).swapaxes(0, 1)
