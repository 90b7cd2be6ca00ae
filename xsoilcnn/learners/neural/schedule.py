"""When to slow down, when to stop, and which rows decide it."""

import math
from dataclasses import dataclass

import numpy as np

from xsoilcnn.samples.groups import deal_groups

STOPPING_PARTS = 7
START_LR, MIN_LR = 1e-5, 1e-6
# On a standardised target, so it means the same in any units.
MIN_IMPROVEMENT = 3e-4


def stopping_rows(groups: np.ndarray, seed: int) -> np.ndarray:
    """Mark the training rows that choose the epoch instead of giving gradients.

    The parts are the same for every seed and consecutive seeds take them in turn, so an ensemble
    learns from all rows.
    """
    parts = min(STOPPING_PARTS, len(np.unique(groups)))
    return deal_groups(groups, parts, np.random.default_rng(0)) == seed % parts


@dataclass
class Schedule:
    """Linear warm-up, halving on plateaus, and early stopping."""

    base_lr: float
    warmup_epochs: int
    plateau_patience: int
    patience: int
    max_epochs: int
    epoch: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    _halvings: int = 0
    _flat_epochs: int = 0

    @property
    def finished(self) -> bool:
        return self.epoch >= self.max_epochs or self.epoch - max(self.best_epoch, self.warmup_epochs) >= self.patience

    @property
    def learning_rate(self) -> float:
        """The rate for the coming epoch."""
        if self.epoch < self.warmup_epochs:
            return START_LR + (self.base_lr - START_LR) * (self.epoch + 1) / self.warmup_epochs
        return max(MIN_LR, self.base_lr / 2**self._halvings)

    def record(self, loss: float) -> bool:
        """End an epoch with its loss on the stopping rows, and say whether it is the best so far."""
        self.epoch += 1
        if loss < self.best_loss - MIN_IMPROVEMENT:
            self.best_epoch, self.best_loss, self._flat_epochs = self.epoch, loss, 0
            return True
        if self.epoch > self.warmup_epochs:
            self._flat_epochs += 1
            if self._flat_epochs >= self.plateau_patience:
                self._halvings, self._flat_epochs = self._halvings + 1, 0
        return False
