"""Predictions and their scores as tables."""

from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice
from xsoilcnn.evaluation.metrics import score
from xsoilcnn.targets.transforms import Transforms

Breakdown = Literal["fold", "quantile"] | None

QUANTILES = (0, 25, 50, 75, 90, 95, 99, 100)
# They divide by the observed mean, which says nothing on a log or logit scale.
NEED_A_ZERO = {"mqi": np.nan, "bias_pct": np.nan}


def score_table(predictions: pd.DataFrame, transform: Transforms, by: Breakdown = None) -> pd.DataFrame:
    """The nine metrics by target and role: in native units, and on the modelled scale if that differs."""
    require_choice("by", by, ["fold", "quantile", None])
    levels = ["target", "role", *([by] if by else [])]
    if by == "quantile":
        groups = np.zeros(len(predictions), int)
        for own in predictions.groupby("target").indices.values():
            groups[own] = _quantile_groups(predictions.iloc[own])
        names = [f"Q{lower}–Q{upper}" for lower, upper in pairwise(QUANTILES)]
        predictions = predictions.assign(quantile=pd.Categorical.from_codes(groups, names))
    predictions = predictions.iloc[pd.Index(transform.targets).get_indexer(predictions.target).argsort(kind="stable")]
    parts = (predictions.sort_values(by, kind="stable") if by else predictions).groupby(
        levels, sort=False, observed=True
    )
    lines = {}
    for (target, role, *part), rows in parts:
        pairs = rows[["observed", "predicted"]].to_numpy().T
        lines[target, role, "native", *part] = {"n": len(rows)} | score(*pairs)
        if (scale := transform[str(target)]).name:
            lines[target, role, scale.name, *part] = {"n": len(rows)} | score(*scale.forward(pairs)) | NEED_A_ZERO
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis([*levels[:2], "scale", *levels[2:]])
    blocks = table.groupby(["target", "role", "scale"], sort=False).ngroup()
    return table.iloc[np.argsort(blocks.to_numpy(), kind="stable")]


def _quantile_groups(rows: pd.DataFrame) -> np.ndarray:
    """A value on an edge belongs to the group below it. Training rows repeat held-out ones, so they set no edge."""
    edges = np.percentile(rows.observed[rows.role != "train"], QUANTILES[1:-1])
    return np.searchsorted(edges, rows.observed, side="left")
