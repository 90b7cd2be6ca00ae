"""Tables of scores, from a table of predictions."""

from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice
from xsoilcnn.evaluation.metrics import score
from xsoilcnn.targets.kinds import TargetSet

Breakdown = Literal["fold", "quantile"] | None

# The edges of the groups that by="quantile" scores.
PERCENTILES = (0, 25, 50, 75, 90, 95, 99, 100)


def score_table(predictions: pd.DataFrame, target_set: TargetSet, by: Breakdown = None) -> pd.DataFrame:
    """Compute all metrics by target and role: in native units, and on the modelled scale if that differs.

    `predictions` has the columns ``target``, ``role``, ``observed`` and ``predicted``, and ``fold`` if `by` asks
    for it.
    """
    require_choice("by", by, ["fold", "quantile", None])
    if by == "quantile":
        predictions = predictions.assign(quantile=_quantile_labels(predictions))
    target_positions = pd.Index(target_set.targets).get_indexer(predictions.target)
    predictions = predictions.iloc[target_positions.argsort(kind="stable")]
    breakdown_levels = []
    if by:
        predictions = predictions.sort_values(by, kind="stable")
        breakdown_levels.append(by)

    scores = {}
    groups = predictions.groupby(["target", "role", *breakdown_levels], sort=False, observed=True)
    for (target, role, *breakdown), rows in groups:
        pairs = rows[["observed", "predicted"]].to_numpy().T
        scores[target, role, "native", *breakdown] = {"n": len(rows)} | score(*pairs)
        scale = target_set[str(target)]
        if scale.name:
            applicable = target_set.kind_of(target_set.targets.index(str(target))).metrics(scale.name)
            modelled = {name: value for name, value in score(*scale.forward(pairs)).items() if name in applicable}
            scores[target, role, scale.name, *breakdown] = {"n": len(rows)} | modelled
    table = pd.DataFrame.from_dict(scores, orient="index").rename_axis(["target", "role", "scale", *breakdown_levels])

    # Bring the folds or quantiles of each target, role and scale together.
    section = table.groupby(["target", "role", "scale"], sort=False).ngroup()
    return table.iloc[np.argsort(section.to_numpy(), kind="stable")]


def _quantile_labels(predictions: pd.DataFrame) -> pd.Categorical:
    """Label each row with the range of percentiles in which its observation lies, among those of its target."""
    codes = np.zeros(len(predictions), int)
    for positions in predictions.groupby("target").indices.values():
        rows = predictions.iloc[positions]
        # Training rows repeat held-out ones, so they set no edge.
        edges = np.percentile(rows.observed[rows.role != "train"], PERCENTILES[1:-1])
        # A value on an edge belongs to the group below it.
        codes[positions] = np.searchsorted(edges, rows.observed, side="left")
    labels = [f"Q{lower}–Q{upper}" for lower, upper in pairwise(PERCENTILES)]
    return pd.Categorical.from_codes(codes, labels)
