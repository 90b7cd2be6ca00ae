"""Signs that the rows at one place are layers, which a model of a single target would average."""

import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from xsoilcnn.tables.cells import as_text
from xsoilcnn.tables.names import plain

DEPTH_WORDS = (
    r"depth|dept\b|depb\b|layer|horizon|\bhzn?\b|\bhzname|tiefe|schicht|profondeur|profundid|\bprof\b|camada|diepte"
)
# Up to this share of the rows may repeat a place, as revisits and slips do.
MAX_POOLED_SHARE = 0.2
MAX_LAYERS = 12
# A column stands for layers if it explains this share of the target's variance within places, and beyond chance.
MIN_EXPLAINED, MIN_F_RATIO = 0.2, 10


def refuse_pooled_layers(table: pd.DataFrame, places: np.ndarray, observed: np.ndarray, inputs: Sequence[str]) -> None:
    """Refuse rows that share a place and differ in depth.

    Parameters
    ----------
    places
        A number for each row, equal where the predictors cannot tell rows apart.
    observed
        (row, target) values.
    inputs
        The columns of targets and predictors.
    """
    shared = np.bincount(places)[places] > 1
    if shared.sum() <= MAX_POOLED_SHARE * len(places):
        return
    others = table.loc[shared, [name for name in table.columns if name not in inputs]]
    places = pd.factorize(places[shared])[0]
    labels = {name: pd.factorize(as_text(column))[0] for name, column in others.items()}
    varying = [
        name for name, codes in labels.items() if _share_varying(codes, places) * shared.mean() > MAX_POOLED_SHARE
    ]
    finding = f"{shared.sum()} rows share {places.max() + 1} places"
    if pair := _find_top_and_bottom(others[varying].select_dtypes("number"), places):
        raise ValueError(
            f"{finding}, and {pair[0]!r} and {pair[1]!r} look like their depths. To map standard layers, pass "
            f"depth={pair!r}. Put uneven horizons through xs.harmonize_depths first. depth=None pools all depths."
        )
    for name in varying:
        if re.search(DEPTH_WORDS, plain(name)) or _explains(labels[name], places, observed[shared]):
            raise ValueError(
                f"{finding} and differ in {name!r}, so they look like layers, whose mean the model would learn. "
                "Name the columns of their top and bottom with depth=, or keep the rows of one layer. "
                "depth=None pools them."
            )


def _share_varying(codes: np.ndarray, places: np.ndarray) -> float:
    return float((pd.Series(codes).groupby(places).transform("nunique") > 1).mean())


def _find_top_and_bottom(numbers: pd.DataFrame, places: np.ndarray) -> tuple[str, str] | None:
    """Two columns of which one row's bottom is mostly the top of another row at its place."""
    starting_at_zero = [name for name, column in numbers.items() if (column.groupby(places).min() == 0).mean() > 0.5]
    for top, bottom in permutations(numbers.columns, 2):
        if top in starting_at_zero and (numbers[bottom] > numbers[top]).mean() > 0.8:
            tops = pd.MultiIndex.from_arrays([places, numbers[top]])
            continued = tops.isin(pd.MultiIndex.from_arrays([places, numbers[bottom]]))
            if continued.sum() > 0.5 * (len(places) - places.max() - 1):
                return top, bottom
    return None


def _explains(codes: np.ndarray, places: np.ndarray, observed: np.ndarray) -> bool:
    """Whether a few labels that recur from place to place go with the target, as layers do and replicates do not."""
    levels = codes.max() + 1
    freedom = len(places) - places.max() - levels
    if levels > MAX_LAYERS or freedom < 1:
        return False
    # Ranks, since a skewed target would hide it.
    ranks = pd.DataFrame(observed).rank()
    within = ranks - ranks.groupby(places).transform("mean")
    explained = (within.groupby(codes).transform("mean").where(within.notna()) ** 2).sum() / (within**2).sum()
    beyond_chance = explained / (levels - 1) > MIN_F_RATIO * (1 - explained) / freedom
    return bool(((explained > MIN_EXPLAINED) & beyond_chance).any())
