"""What all networks share: the hyperparameters of training, the learning rate's schedules, and when to stop."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer, require_choice
from xsoilcnn._core.groups import split_groups_evenly
from xsoilcnn.learners.protocol import Learner

Loss = Literal["smooth_l1", "mse", "mae"]

# One of this many parts of the training rows chooses the epoch.
STOPPING_PARTS = 7
# The fewest steps that a batch size should leave an epoch.
MIN_STEPS = 4
START_LR = 1e-5
MIN_LR = 1e-6
# The fall in loss that counts as progress. The target is standardised, so it means the same in any units.
MIN_IMPROVEMENT = 3e-4
# An epoch of a small survey is only a few steps, too few to tell a plateau from noise. So the default patience is
# also counted in steps, and in rows where the steps are large.
PATIENCE_EPOCHS = 8
PATIENCE_STEPS = 160
PATIENCE_ROWS = PATIENCE_STEPS * 128
MIN_CYCLE_STEPS = 120
# The share of a cycle after which its learning rate is highest.
CYCLE_PEAK = 0.15


@dataclass(frozen=True, kw_only=True)
class NeuralLearner(Learner):
    """The base of the families that Adam trains.

    By default, a seventh of the training rows, which differs from seed to seed, decides when training stops.

    Parameters
    ----------
    max_epochs : int, default 200
        The most epochs to train for.
    patience : int, optional
        Training ends this many epochs after the best one. By default it is 8 epochs or 160 steps, whichever is
        longer. Steps of over 128 rows count for as much more.
    base_lr : float, default 0.002
        The highest learning rate.
    warmup_epochs : int, default 2
        The number of epochs over which the learning rate rises to `base_lr`.
    plateau_patience : int, optional
        The learning rate halves after this many epochs without progress. By default it is a third of the patience.
    loss_fn : {"smooth_l1", "mse", "mae"}, default "smooth_l1"
        The loss, on the standardised target.
    weight_decay : float, default 0.0001
        The L2 penalty on every parameter.
    batch_size : int, default 128
        The rows in a step. It is lowered, as far as 16, where an epoch would have fewer than four steps.
    averaged_epochs : float, default 2.0
        The weights that are judged and kept are a moving average over about this many epochs. Use 0 for no average.
    cycle_epochs : int, optional
        Instead of stopping early, learn from every row for this many epochs, or for 120 steps if that is longer,
        while the learning rate rises to `base_lr` and falls to zero. `max_epochs` still limits it. The patience,
        warm-up and averaging then play no part.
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
        self._set_fields(
            max_epochs=as_integer("max_epochs", self.max_epochs),
            base_lr=as_float("base_lr", self.base_lr, allow_zero=False),
            warmup_epochs=as_integer("warmup_epochs", self.warmup_epochs, 0),
            loss_fn=str(self.loss_fn),
            weight_decay=as_float("weight_decay", self.weight_decay),
            batch_size=as_integer("batch_size", self.batch_size, 2),
            averaged_epochs=as_float("averaged_epochs", self.averaged_epochs),
        )
        for name in ["patience", "plateau_patience", "cycle_epochs"]:
            value = getattr(self, name)
            if value is not None:
                self._set_fields(**{name: as_integer(name, value)})


@dataclass
class Schedule:
    """The state of training with linear warm-up, halving on plateaus, and early stopping."""

    base_lr: float
    warmup_epochs: int
    plateau_patience: int
    patience: int
    max_epochs: int
    epoch: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    _n_halvings: int = 0
    _n_flat_epochs: int = 0

    @classmethod
    def from_learner(cls, learner: NeuralLearner, steps_per_epoch: int, rows_per_epoch: int) -> "Schedule":
        """Start the schedule that `learner` asks for, with the default patience where it names none."""
        epochs_for_enough_steps = min(PATIENCE_STEPS // steps_per_epoch, PATIENCE_ROWS // rows_per_epoch)
        patience = learner.patience or max(PATIENCE_EPOCHS, epochs_for_enough_steps)
        plateau_patience = learner.plateau_patience or math.ceil(patience / 3)
        return cls(learner.base_lr, learner.warmup_epochs, plateau_patience, patience, learner.max_epochs)

    @property
    def is_finished(self) -> bool:
        """Whether the epochs or the patience have run out."""
        epochs_without_progress = self.epoch - max(self.best_epoch, self.warmup_epochs)
        return self.epoch >= self.max_epochs or epochs_without_progress >= self.patience

    @property
    def learning_rate(self) -> float:
        """The rate for the coming epoch."""
        if self.epoch < self.warmup_epochs:
            return START_LR + (self.base_lr - START_LR) * (self.epoch + 1) / self.warmup_epochs
        return max(MIN_LR, self.base_lr / 2**self._n_halvings)

    def record(self, loss: float) -> bool:
        """End an epoch with its loss on the stopping rows, and return whether it is the best so far."""
        self.epoch += 1
        if loss < self.best_loss - MIN_IMPROVEMENT:
            self.best_epoch = self.epoch
            self.best_loss = loss
            self._n_flat_epochs = 0
            return True
        if self.epoch > self.warmup_epochs:
            self._n_flat_epochs += 1
            if self._n_flat_epochs >= self.plateau_patience:
                self._n_halvings += 1
                self._n_flat_epochs = 0
        return False


def cycle_rates(learner: NeuralLearner, steps_per_epoch: int) -> np.ndarray:
    """Return the learning rates of one rise and fall, with shape (n_epochs, steps_per_epoch)."""
    n_epochs = max(learner.cycle_epochs or 0, math.ceil(MIN_CYCLE_STEPS / steps_per_epoch))
    n_epochs = min(n_epochs, learner.max_epochs)
    n_steps = n_epochs * steps_per_epoch
    progress = (np.arange(n_steps) + 0.5) / n_steps
    return learner.base_lr * np.interp(progress, [0, CYCLE_PEAK, 1], [0, 1, 0]).reshape(n_epochs, -1)


def stopping_rows(groups: np.ndarray, seed: int) -> np.ndarray:
    """Mark the training rows that choose the epoch instead of giving gradients.

    The parts are the same for every seed, and consecutive seeds take them in turn, so an ensemble learns from all rows.
    """
    n_parts = min(STOPPING_PARTS, len(np.unique(groups)))
    return split_groups_evenly(groups, n_parts, np.random.default_rng(0)) == seed % n_parts


def usable_batch_sizes(options: list[int], n_train: int) -> list[int]:
    """Return the sizes that give an epoch four steps or, if none does, the largest power of two that does.

    >>> usable_batch_sizes([128, 256, 512], 1100), usable_batch_sizes([128, 256, 512], 100)
    ([128, 256], [16])
    """
    usable = [size for size in options if n_train // size >= MIN_STEPS]
    if usable:
        return usable
    largest = max(2, n_train // MIN_STEPS)
    return [2 ** int(math.log2(largest))]
