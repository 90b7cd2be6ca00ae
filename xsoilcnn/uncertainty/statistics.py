"""Forwards to `xsoilcnn.targets`. Use `TargetSet.decode` and `seed_statistics.ensemble_statistics` instead."""

from collections.abc import Sequence

import numpy as np

from xsoilcnn.targets.kinds import TargetSet
from xsoilcnn.targets.scales import Clamp
from xsoilcnn.targets.seed_statistics import SeedStatistics, ensemble_statistics

__all__ = ["ensemble_statistics", "target_statistics"]


def target_statistics(outputs: np.ndarray, target_set: TargetSet, clamps: Sequence[Clamp]) -> list[SeedStatistics]:
    """Return ``target_set.decode(outputs, clamps)``."""
    return target_set.decode(outputs, clamps)
