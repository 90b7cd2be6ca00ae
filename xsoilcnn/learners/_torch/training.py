"""Training one network from one seed, with Adam on standardised targets.

There are two schedules. By default, some rows are held out, and the epoch with the lowest loss on them is kept. With
`cycle_epochs`, all rows give gradients while the learning rate rises and falls once, and the last weights are kept.

All random numbers come from two generators that start at the seed: torch's for the initial weights and dropout, and
NumPy's for the batches and their augmentation. So a result does not depend on what trains beside it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from xsoilcnn._core.tensors import torch_task
from xsoilcnn.learners._torch.layers import initialise, to_arrays
from xsoilcnn.learners._torch.network import Network
from xsoilcnn.learners.neural import MIN_STEPS, NeuralLearner, Schedule, cycle_rates, stopping_rows
from xsoilcnn.learners.protocol import Member

# In smaller batches, batch norm adds more noise than the extra steps are worth.
MIN_BATCH_ROWS = 16
# The most held-out rows that are predicted at once.
MAX_STOPPING_BATCH_ROWS = 256
MAX_GRADIENT_NORM = 1.0
LOSSES = {"smooth_l1": F.smooth_l1_loss, "mse": F.mse_loss, "mae": F.l1_loss}

Arrays = dict[str, np.ndarray]
# Returns the network's arguments for some rows. It is given a generator only where the rows may be augmented.
BatchLoader = Callable[[np.ndarray, np.random.Generator | None], tuple[Tensor, ...]]


def train_network(
    learner: NeuralLearner,
    network: nn.Module,
    load_batch: BatchLoader,
    targets: np.ndarray,
    groups: np.ndarray,
    seed: int,
    device: str,
) -> Member:
    """Initialise and train a network.

    Parameters
    ----------
    learner : NeuralLearner
        The hyperparameters of training.
    network : Module
        An untrained network whose last module is its linear output layer.
    load_batch : callable
        Returns the network's arguments for some rows of `targets`.
    targets : ndarray of shape (n_samples, n_targets)
        On the modelled scale, and NaN where not observed.
    groups : ndarray of shape (n_samples,)
        Rows of one group are held out together.
    seed : int
        The seed of all random numbers.
    device : str
        Where to train.

    Returns
    -------
    Member
        Weights that predict on the scale of `targets`, and a record of the training.
    """
    is_held_out = np.zeros(len(groups), bool) if learner.cycle_epochs else stopping_rows(groups, seed)
    training_rows = np.flatnonzero(~is_held_out)
    if len(training_rows) < 2:
        raise ValueError(
            f"Too few points: {len(targets)} rows in {len(np.unique(groups))} places cannot both train a network "
            "and stop it. Add points, or use a design that leaves more of them for training."
        )
    mean = np.nanmean(targets, axis=0)
    scale = np.nanstd(targets, axis=0)
    scale[scale == 0] = 1
    standardised = (targets - mean) / scale

    with torch_task(device), torch.enable_grad():
        trainer = _Trainer(learner, network, load_batch, standardised, training_rows, seed, device)
        if learner.cycle_epochs:
            arrays, info = trainer.train_one_cycle()
        else:
            arrays, info = trainer.train_with_early_stopping(np.flatnonzero(is_held_out))
    if arrays is None:
        raise FloatingPointError(
            f"Training with seed {seed} never reached a finite loss. Lower base_lr, and check the predictors "
            "for extreme values."
        )

    # The output layer takes over the targets' mean and scale. Its weight and bias are the last two arrays.
    weight_name, bias_name = list(arrays)[-2:]
    arrays[weight_name] = (arrays[weight_name] * scale[:, None]).astype(np.float32)
    arrays[bias_name] = (arrays[bias_name] * scale + mean).astype(np.float32)
    n_parameters = sum(parameter.numel() for parameter in network.parameters())
    return Member(seed, arrays, info | {"steps_per_epoch": trainer.steps_per_epoch, "complexity": n_parameters})


class _Trainer:
    """The state of one training.

    Both schedules return the weights to keep, or None if none were finite, and a record for `Member.info`.
    """

    def __init__(
        self,
        learner: NeuralLearner,
        network: nn.Module,
        load_batch: BatchLoader,
        targets: np.ndarray,
        training_rows: np.ndarray,
        seed: int,
        device: str,
    ) -> None:
        self._learner = learner
        self._network = network
        self._load_batch = load_batch
        self._targets = targets.astype(np.float32)
        self._training_rows = training_rows
        self._rng = np.random.default_rng(seed)
        self._device = device

        n_rows = len(training_rows)
        size_for_enough_steps = max(MIN_BATCH_ROWS, n_rows // MIN_STEPS)
        self._batch_size = min(learner.batch_size, n_rows, size_for_enough_steps)
        self.steps_per_epoch = n_rows // self._batch_size
        self._rows_per_epoch = self.steps_per_epoch * self._batch_size

        initialise(network, torch.Generator().manual_seed(seed))
        self._constrain_weights()
        network.to(device)
        self._parameters = list(network.parameters())
        self._optimiser = torch.optim.Adam(self._parameters, weight_decay=learner.weight_decay, fused=True)

    def train_one_cycle(self) -> tuple[Arrays | None, dict[str, Any]]:
        """Train while the learning rate rises and falls once, and keep the last weights."""
        rates = cycle_rates(self._learner, self.steps_per_epoch)
        for epoch_rates in rates:
            for rows, rate in zip(self._draw_batches(), epoch_rates.tolist(), strict=True):
                self._step(rows, rate)
        arrays = to_arrays(self._network)
        info = {"epochs": len(rates)}
        if not all(np.isfinite(values).all() for values in arrays.values()):
            return None, info
        return arrays, info

    def train_with_early_stopping(self, held_out_rows: np.ndarray) -> tuple[Arrays | None, dict[str, Any]]:
        """Train until the loss on `held_out_rows` stops falling, and keep the best epoch's weights."""
        # A moving average of the weights is scored and kept, which evens out the noise of the last few steps.
        decay = 1 - 1 / max(1, self._learner.averaged_epochs * self.steps_per_epoch)
        average = AveragedModel(self._network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True).eval()
        schedule = Schedule.from_learner(self._learner, self.steps_per_epoch, self._rows_per_epoch)
        held_out_batches = np.array_split(held_out_rows, 1 + len(held_out_rows) // MAX_STOPPING_BATCH_ROWS)
        best_arrays = None
        losses = []
        while not schedule.is_finished:
            for rows in self._draw_batches():
                self._step(rows, schedule.learning_rate)
                average.update_parameters(self._network)
            with torch.inference_mode():
                predicted = torch.cat([average(*self._load_batch(rows, None)) for rows in held_out_batches])
            loss = self._loss(predicted, held_out_rows).item()
            losses.append(loss)
            is_best = schedule.record(loss)
            if is_best:
                best_arrays = to_arrays(average.module)
        return best_arrays, {"best_epoch": schedule.best_epoch, "epochs": schedule.epoch, "stopping_loss": losses}

    def _draw_batches(self) -> np.ndarray:
        """Shuffle the training rows into shape (steps_per_epoch, batch_size). The remainder misses this epoch."""
        shuffled = self._rng.permutation(self._training_rows)
        return shuffled[: self._rows_per_epoch].reshape(self.steps_per_epoch, self._batch_size)

    def _step(self, rows: np.ndarray, learning_rate: float) -> None:
        """Update the weights once, from one batch."""
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._optimiser.zero_grad()
        self._loss(self._network(*self._load_batch(rows, self._rng)), rows).backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        self._optimiser.step()
        self._constrain_weights()

    def _constrain_weights(self) -> None:
        if isinstance(self._network, Network):
            self._network.centre_kernels()

    def _loss(self, predicted: Tensor, rows: np.ndarray) -> Tensor:
        """Return the mean loss of `predicted`, of shape (n_rows, n_targets), over the targets that were observed."""
        predicted = predicted.flatten()
        observed = self._targets[rows].ravel()
        is_missing = np.isnan(observed)
        if is_missing.any():
            present = np.flatnonzero(~is_missing)
            predicted = predicted[torch.from_numpy(present)]
            observed = observed[present]
        loss_function = LOSSES[self._learner.loss_fn]
        return loss_function(predicted, torch.from_numpy(observed).to(self._device))


def turn_randomly(patches: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each patch of (n_samples, side, side, n_channels) one of the eight rotations and reflections."""
    n_samples, side = patches.shape[:2]
    cell_orders = _symmetries(side)[rng.integers(8, size=n_samples)]
    first_cells = side**2 * np.arange(n_samples)[:, None]
    cells = patches.reshape(n_samples * side**2, -1)
    return cells.take(first_cells + cell_orders, axis=0).reshape(patches.shape)


@cache
def _symmetries(side: int) -> np.ndarray:
    """Return the order of a patch's cells under each rotation and reflection, with shape (8, side * side)."""
    cells = np.arange(side**2).reshape(side, side)
    return np.array([np.rot90(square, n_turns).ravel() for square in (cells, cells.T) for n_turns in range(4)])
