"""Training one network from one seed."""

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
from xsoilcnn.learners.neural import MIN_STEPS, NeuralLearner, Schedule, cycle_rates, stopping_rows
from xsoilcnn.learners.protocol import Member


def turn_randomly(patches: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each of the (n, y, x, channel) patches one of the eight rotations and reflections."""
    n, window = patches.shape[:2]
    cells = _symmetries(window)[rng.integers(8, size=n)] + window**2 * np.arange(n)[:, None]
    return patches.reshape(n * window**2, -1).take(cells, axis=0).reshape(patches.shape)


@cache
def _symmetries(window: int) -> np.ndarray:
    cells = np.arange(window**2).reshape(window, window)
    return np.array([np.rot90(side, turns).ravel() for side in (cells, cells.T) for turns in range(4)])


Arrays = dict[str, np.ndarray]

MIN_BATCH = 16  # below it, batch norm adds more noise than more steps are worth
LOSSES = {"smooth_l1": F.smooth_l1_loss, "mse": F.mse_loss, "mae": F.l1_loss}

# The network's arguments for some training rows. A generator is passed only where they may be augmented.
Inputs = Callable[[np.ndarray, np.random.Generator | None], tuple[Tensor, ...]]


def train_network(
    settings: NeuralLearner,
    network: nn.Module,
    inputs: Inputs,
    targets: np.ndarray,
    groups: np.ndarray,
    seed: int,
    device: str,
) -> Member:
    """Train an untrained `network`, whose last module is its linear output layer."""
    stops = np.zeros(len(groups), bool) if settings.cycle_epochs else stopping_rows(groups, seed)
    if (~stops).sum() < 2:
        raise ValueError(
            f"Too few points: {len(targets)} rows in {len(np.unique(groups))} places cannot both train a network "
            "and stop it. Add points, or use a design that leaves more of them for training."
        )
    mean, scale = np.nanmean(targets, axis=0), np.nanstd(targets, axis=0)
    scale[scale == 0] = 1
    with torch_task(device), torch.enable_grad():
        trainer = _Trainer(settings, network, inputs, (targets - mean) / scale, np.flatnonzero(~stops), seed, device)
        best, info = trainer.cycle() if settings.cycle_epochs else trainer.until_stopped(np.flatnonzero(stops))
    if best is None:
        raise FloatingPointError(
            f"Training with seed {seed} never reached a finite loss. Lower base_lr, and check the predictors "
            "for extreme values."
        )
    # The output layer takes over the target's scale, so the stored network predicts in modelled units.
    *_, weight, bias = best
    best[weight] = (best[weight] * scale[:, None]).astype(np.float32)
    best[bias] = (best[bias] * scale + mean).astype(np.float32)
    size = sum(map(torch.numel, network.parameters()))
    return Member(seed, best, info | {"steps_per_epoch": trainer.steps, "complexity": size})


class _Trainer:
    """Adam on the rows `learning`. Both schedules return the weights to keep, if any are finite, and a record."""

    def __init__(
        self,
        settings: NeuralLearner,
        network: nn.Module,
        inputs: Inputs,
        standard: np.ndarray,
        learning: np.ndarray,
        seed: int,
        device: str,
    ) -> None:
        self._settings, self._network, self._inputs, self._device = settings, network, inputs, device
        self._standard, self._learning, self._rng = standard.astype(np.float32), learning, np.random.default_rng(seed)
        self._batch_size = min(settings.batch_size, len(learning), max(MIN_BATCH, len(learning) // MIN_STEPS))
        self.steps = len(learning) // self._batch_size
        self._constrain = getattr(network, "constrain", lambda: None)
        initialise(network, torch.Generator().manual_seed(seed))
        self._constrain()
        self._weights = list(network.to(device).parameters())
        self._optimiser = torch.optim.Adam(self._weights, weight_decay=settings.weight_decay, fused=True)

    def cycle(self) -> tuple[Arrays | None, dict[str, Any]]:
        rates = cycle_rates(self._settings, self.steps)
        for epoch in rates:
            for rows, rate in zip(self._batches(), epoch.tolist(), strict=True):
                self._step(rows, rate)
        arrays = to_arrays(self._network)
        return arrays if all(np.isfinite(values).all() for values in arrays.values()) else None, {"epochs": len(rates)}

    def until_stopped(self, stopping: np.ndarray) -> tuple[Arrays | None, dict[str, Any]]:
        # Its weights trail the network's, which evens out the last few steps' noise before an epoch is judged.
        decay = 1 - 1 / max(1, self._settings.averaged_epochs * self.steps)
        average = AveragedModel(self._network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True).eval()
        schedule = Schedule.from_learner(self._settings, self.steps, self.steps * self._batch_size)
        best = None
        history = []
        while not schedule.is_finished:
            for rows in self._batches():
                self._step(rows, schedule.learning_rate)
                average.update_parameters(self._network)
            with torch.inference_mode():
                batches = np.array_split(stopping, 1 + len(stopping) // 256)
                predicted = torch.cat([average(*self._inputs(rows, None)) for rows in batches])
            history.append(self._loss(predicted, stopping).item())
            if schedule.record(history[-1]):
                best = to_arrays(average.module)
        return best, {"best_epoch": schedule.best_epoch, "epochs": schedule.epoch, "stopping_loss": history}

    def _batches(self) -> np.ndarray:
        return self._rng.permutation(self._learning)[: self.steps * self._batch_size].reshape(self.steps, -1)

    def _step(self, rows: np.ndarray, rate: float) -> None:
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.zero_grad()
        self._loss(self._network(*self._inputs(rows, self._rng)), rows).backward()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        self._optimiser.step()
        self._constrain()

    def _loss(self, predicted: Tensor, rows: np.ndarray) -> Tensor:
        predicted, observed = predicted.flatten(), self._standard[rows].ravel()
        if (missing := np.isnan(observed)).any():
            predicted, observed = predicted[torch.from_numpy(np.flatnonzero(~missing))], observed[~missing]
        return LOSSES[self._settings.loss_fn](predicted, torch.from_numpy(observed).to(self._device))
