"""Digests that tell which model made a map. They are equal for a model and its loaded copy, in any release."""

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._formats import MODEL_ATTRIBUTE, digest
from xsoilcnn.training.ensemble import Ensemble

CALIBRATING = ["observed", "predicted", "fold", "group", "di"]
FINGERPRINT_DIGITS = 16


def full_digest(ensemble: Ensemble) -> str:
    """It takes numbers and no settings, which a release may add to. Those, like an estimator, show in predictions."""
    final = ensemble.final
    arrays = [values for member in final.members for _, values in sorted(member.arrays.items())]
    return digest(
        _meaning(ensemble),
        [int(member.seed) for member in final.members],
        *arrays,
        *_tables(ensemble, ensemble.reserved),
    )


def fingerprint(ensemble: Ensemble) -> str:
    """A short digest of the model's predictions at its own rows, which is quick however large the model is."""
    if fingerprint not in ensemble.memo:
        # The test rows leave no trace in a map.
        tables = _tables(ensemble, ensemble.reserved[ensemble.reserved.role == "calibration"])
        ensemble.memo[fingerprint] = digest(_meaning(ensemble), *tables)[:FINGERPRINT_DIGITS]
    return ensemble.memo[fingerprint]


def require_made_by(ensemble: Ensemble, maps: xr.Dataset, band: str) -> None:
    """Refuse a band that says that another model made it. A store of format version 1 says so by the full digest."""
    mark = maps[band].attrs.get(MODEL_ATTRIBUTE, maps.attrs.get(MODEL_ATTRIBUTE))
    if mark is None:
        return
    if mark != (fingerprint(ensemble) if len(mark) == FINGERPRINT_DIGITS else full_digest(ensemble)):
        raise ValueError(
            f"The map's {band} was made by another model, so this one's errors are not the map's. "
            "Pass the model that made it, or map this one."
        )


def _meaning(ensemble: Ensemble) -> list[object]:
    recipe = ensemble.recipe
    return [recipe.targets, recipe.units, recipe.scales, recipe.rules, ensemble.final.clamps]


def _tables(ensemble: Ensemble, reserved: pd.DataFrame) -> list[np.ndarray]:
    held_out = [reserved, *(source.rows for source in ensemble.sources.values())]
    tables = [ensemble.training.filter(regex=r"^(x|y|predicted_\d+)$"), *(rows[CALIBRATING] for rows in held_out)]
    return [table.to_numpy(np.float64) for table in tables]
