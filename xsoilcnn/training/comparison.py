"""Comparing two configurations, fold by fold."""

import numpy as np
import pandas as pd

from xsoilcnn.evaluation.ranking import DIRECTIONS, paired_difference
from xsoilcnn.training.tuning import Tuning


def compare(first: Tuning, first_config: str, second: Tuning, second_config: str, corrected: bool) -> pd.DataFrame:
    first.require_finished(first_config)
    second.require_finished(second_config)
    if not _scored_alike(first, second):
        raise ValueError(
            "The runs differ in their folds or their observed values, so their scores do not pair. "
            "Train both with one plan: resampling=run.plan."
        )
    ours, theirs = first.replicates.loc[first_config], second.replicates.loc[second_config]
    if (folds := ours.index.get_level_values("fold").nunique()) < 3:
        raise ValueError(
            f"A paired interval needs 3 folds that can be scored apart, and this plan has {folds}. "
            "Compare the runs' predictions with xs.block_bootstrap instead."
        )
    sizes = first.plan.sizes
    overlap = sizes.validation.sum() / sizes.train.sum() if corrected else 0.0
    lines = {}
    for target, other_target in zip(first.data.recipe.targets, second.data.recipe.targets, strict=True):
        for metric in DIRECTIONS:
            own, other = ours.loc[target, metric], theirs.loc[other_target, metric]
            means = {"this": own.mean(), "other": other.mean()}
            lines[target, metric] = means | paired_difference((own - other).to_numpy(), overlap)
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis(["target", "metric"])


def _scored_alike(first: Tuning, second: Tuning) -> bool:
    def scored(tuning: Tuning) -> list[np.ndarray]:
        facts = np.column_stack([tuning.data.coordinates, tuning.data.observed])
        return [facts[validation] for _, validation in tuning.plan.folds]

    ours, theirs = scored(first), scored(second)
    return len(ours) == len(theirs) and all(np.array_equal(a, b, True) for a, b in zip(ours, theirs, strict=True))
