"""Predictions and their scores as tables."""

import numpy as np
import pandas as pd

from xsoilcnn.evaluation.metrics import score
from xsoilcnn.samples.transforms import Transform
from xsoilcnn.training.data import TrainingData


def prediction_table(data: TrainingData, rows: np.ndarray, predicted: np.ndarray, **labels: object) -> pd.DataFrame:
    """One line per measured (row, target), in native units, indexed by sample."""
    row, target = np.nonzero(~np.isnan(data.observed[rows]))
    columns = {
        **{name: np.broadcast_to(np.asarray(value), len(rows))[row] for name, value in labels.items()},
        "target": np.array(data.recipe.targets)[target],
        "x": data.coordinates[rows[row], 0],
        "y": data.coordinates[rows[row], 1],
        "observed": data.observed[rows[row], target],
        "predicted": predicted[row, target],
    }
    return pd.DataFrame(columns, index=pd.Index(data.ids[rows[row]], name="sample"))


def pooled_scores(predictions: pd.DataFrame, transform: Transform) -> pd.DataFrame:
    """The nine metrics by role and target: in native units, and on the modelled scale if that differs."""
    lines = {}
    for (role, target), part in predictions.groupby(["role", "target"], sort=False):
        pairs = part[["observed", "predicted"]].to_numpy().T
        lines[target, role, "native"] = {"n": len(part)} | score(*pairs)
        if transform.name:
            lines[target, role, transform.name] = {"n": len(part)} | score(*transform.forward(pairs))
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis(["target", "role", "scale"])
