"""What all networks share: the hyperparameters of training, and when to stop."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer, require_choice
from xsoilcnn._core.groups import deal_groups
from xsoilcnn.learners.protocol import Learner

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


Loss = Literal["smooth_l1", "mse", "mae"]

MIN_STEPS = 4
# An epoch of a small survey is only a few steps, too few to tell a plateau from noise.
PATIENCE_EPOCHS, PATIENCE_STEPS, PATIENCE_ROWS = 8, 160, 160 * 128
CYCLE_STEPS, CYCLE_PEAK = 120, 0.15


@dataclass(frozen=True, kw_only=True)
class NeuralLearner(Learner):
    """A family that is trained by Adam, and by default stopped on a rotating seventh of its training rows.

    Parameters
    ----------
    max_epochs, patience
        Training ends after `max_epochs`, or `patience` epochs after the best one. By default the
        patience is 8 epochs or 160 steps, whichever is longer. Steps of over 128 rows count for as much more.
    base_lr, warmup_epochs, plateau_patience
        The learning rate rises to `base_lr` over `warmup_epochs`, then halves after each `plateau_patience`
        epochs without progress: by default a third of the patience.
    loss_fn
        "smooth_l1", "mse" or "mae", on the standardised target.
    weight_decay
        The L2 penalty on every parameter.
    batch_size
        Rows per step. It is lowered, as far as 16, where an epoch would have fewer than four steps.
    averaged_epochs
        The weights that are judged and kept are a moving average over about this many epochs; 0 for none.
    cycle_epochs
        Instead of stopping, learn from every row for this many epochs, or 120 steps if that is longer, while the
        rate rises to `base_lr` and falls to zero. Of the above, only `max_epochs` still bears on the schedule.
    """

    max_epochs: int = 200
    patience: int | None = None
    base_lr: float = 2e-3
    warmup_epochs: int = 2
    plateau_patience: int | None = None
    loss_fn: Loss = "smooth_l1"
    weight_decay: float = 1e-4
    batch_size: int = 128
    averaged_epochs: float = 2.0
    cycle_epochs: int | None = None

    def __post_init__(self) -> None:
        require_choice("loss_fn", self.loss_fn, get_args(Loss))
        optional = {name: getattr(self, name) for name in ("patience", "plateau_patience", "cycle_epochs")}
        self._set_fields(
            max_epochs=as_integer("max_epochs", self.max_epochs),
            base_lr=as_float("base_lr", self.base_lr, zero=False),
            warmup_epochs=as_integer("warmup_epochs", self.warmup_epochs, 0),
            loss_fn=str(self.loss_fn),
            weight_decay=as_float("weight_decay", self.weight_decay),
            batch_size=as_integer("batch_size", self.batch_size, 2),
            averaged_epochs=as_float("averaged_epochs", self.averaged_epochs),
            **{name: as_integer(name, value) for name, value in optional.items() if value is not None},
        )

    def cycle(self, steps_per_epoch: int) -> np.ndarray:
        """The learning rates, as (epoch, step), of `cycle_epochs`."""
        epochs = min(self.max_epochs, max(self.cycle_epochs or 0, math.ceil(CYCLE_STEPS / steps_per_epoch)))
        progress = (np.arange(epochs * steps_per_epoch) + 0.5) / (epochs * steps_per_epoch)
        return self.base_lr * np.interp(progress, [0, CYCLE_PEAK, 1], [0, 1, 0]).reshape(epochs, -1)

    def schedule(self, steps_per_epoch: int, rows_per_epoch: int) -> Schedule:
        enough = min(PATIENCE_STEPS // steps_per_epoch, PATIENCE_ROWS // rows_per_epoch)
        patience = self.patience or max(PATIENCE_EPOCHS, enough)
        plateau_patience = self.plateau_patience or math.ceil(patience / 3)
        return Schedule(self.base_lr, self.warmup_epochs, plateau_patience, patience, self.max_epochs)


def usable_batch_sizes(options: list[int], n_train: int) -> list[int]:
    """Those that give an epoch four steps; failing that, the largest power of two that does.

    >>> usable_batch_sizes([128, 256, 512], 1100), usable_batch_sizes([128, 256, 512], 100)
    ([128, 256], [16])
    """
    usable = [size for size in options if n_train // size >= MIN_STEPS]
    return usable or [2 ** int(math.log2(max(2, n_train // MIN_STEPS)))]
