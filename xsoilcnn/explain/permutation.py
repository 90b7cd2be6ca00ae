"""Permutation importance, and the hiding of any cells and channels, on which context importance also runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from xsoilcnn._checks import require_choice, whole_number
from xsoilcnn._warn import warn_user
from xsoilcnn.explain.blocks import Strata, derangement
from xsoilcnn.explain.inquiry import Inquiry
from xsoilcnn.explain.results import Importance, ranked
from xsoilcnn.explain.scoring import Scored
from xsoilcnn.explain.study import Batch
from xsoilcnn.learners.inspection import Change

Fill = Literal["donor", "mean"]
# From a batch and the patches that may replace its own, to the (member, row) predictions of each variant.
Variants = Callable[[Batch, np.ndarray], Iterable[np.ndarray]]

MOST_UNCHANGED = 0.2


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
        whole_number("draws", self.draws)
        require_choice("fill", self.fill, get_args(Fill))
        if self.fill == "mean" and self.within is not None:
            raise ValueError("fill='mean' takes no donors, so within= has nothing to choose. Leave one of them out.")

    def measure(self, inquiry: Inquiry) -> Importance:
        names = inquiry.study.variables.names
        changed = self.predict(inquiry, hiding([Region(variable) for variable in range(len(names))]))
        table = self.losses(inquiry, names, changed, inquiry.native)[0]
        return Importance(ranked(table), **inquiry.described(self.quantity(inquiry), **self.facts(inquiry)))

    def predict(self, inquiry: Inquiry, variants: Variants) -> np.ndarray:
        """Native (variant, draw, 1 + member, row) predictions."""
        return np.concatenate(inquiry.over_rows(partial(_predict, variants, self._donors(inquiry)), self.name), axis=-1)

    def facts(self, inquiry: Inquiry) -> dict[str, str]:
        strata = f"the same {self.within}" if isinstance(self.within, str) else "the same stratum"
        drawn = f"another row{'' if self.within is None else f' of {strata}'}, in {self.draws} draws"
        return {
            "Replaced by": "the training mean" if self.fill == "mean" else drawn,
            "Unchanged": self.unchanged(inquiry, inquiry.native),
        }

    def _donors(self, inquiry: Inquiry) -> Sequence[np.ndarray | None]:
        """They come from all explained rows. A fold's own lie close together, and would understate a regional trend."""
        if self.fill == "mean":
            return [None]
        rng, rows = np.random.default_rng(self.random_state), np.arange(inquiry.study.n_rows)
        strata = np.zeros_like(rows) if self.within is None else inquiry.strata(self.within, "within")
        donors = [derangement(strata, rng) for _ in range(self.draws)]
        if (unchanged := np.mean(donors[0] == rows)) == 1:
            raise ValueError("No two rows share a stratum of within=, so none can be changed. Use larger strata.")
        if unchanged > MOST_UNCHANGED:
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
