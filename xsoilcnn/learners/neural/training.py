"""Training one network from one seed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from xsoilcnn._tensors import torch_task
from xsoilcnn.learners.neural.layers import initialise, to_arrays
from xsoilcnn.learners.neural.schedule import stopping_rows
from xsoilcnn.learners.neural.settings import MIN_STEPS, NeuralLearner
from xsoilcnn.learners.protocol import Member

LOSSES = {"smooth_l1": F.smooth_l1_loss, "mse": F.mse_loss, "mae": F.l1_loss}

# The network's input for some training rows. A generator is passed only where they may be augmented.
Inputs = Callable[[np.ndarray, np.random.Generator | None], Tensor]


def train_network(
    settings: NeuralLearner,
    build: Callable[[], nn.Module],
    inputs: Inputs,
    targets: np.ndarray,
    groups: np.ndarray,
    seed: int,
    device: str,
) -> Member:
    """Train the network that `build` returns, whose last module is its linear output layer."""
    stops = stopping_rows(groups, seed)
    learning, stopping = np.flatnonzero(~stops), np.flatnonzero(stops)
    if len(learning) < 2:
        raise ValueError(
            f"Too few points: {len(targets)} rows in {len(np.unique(groups))} places cannot both train a network "
            "and stop it. Add points, or use a design that leaves more of them for training."
        )
    mean, scale = np.nanmean(targets, axis=0), np.nanstd(targets, axis=0)
    scale[scale == 0] = 1
    standard = ((targets - mean) / scale).astype(np.float32)
    batch_size = max(2, min(settings.batch_size, len(learning) // MIN_STEPS))
    steps = len(learning) // batch_size
    schedule, rng = settings.schedule(steps), np.random.default_rng(seed)

    def loss_of(predicted: Tensor, rows: np.ndarray) -> Tensor:
        observed = torch.from_numpy(standard[rows].ravel()).to(device)
        if np.isnan(standard[rows]).any():
            measured = torch.from_numpy(np.flatnonzero(~np.isnan(standard[rows]))).to(device)
            predicted, observed = predicted.flatten()[measured], observed[measured]
        return LOSSES[settings.loss_fn](predicted.flatten(), observed)

    with torch_task(device), torch.enable_grad():
        network = build()
        initialise(network, torch.Generator().manual_seed(seed))
        network.to(device)
        # Its weights trail the network's, which evens out the last few steps' noise before an epoch is judged.
        decay = 1 - 1 / max(1, settings.averaged_epochs * steps)
        average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True).eval()
        weights = list(network.parameters())
        optimiser = torch.optim.Adam(weights, weight_decay=settings.weight_decay, fused=True)
        best, history = None, []
        while not schedule.finished:
            optimiser.param_groups[0]["lr"] = schedule.learning_rate
            for rows in rng.permutation(learning)[: steps * batch_size].reshape(steps, batch_size):
                optimiser.zero_grad()
                loss_of(network(inputs(rows, rng)), rows).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                optimiser.step()
                average.update_parameters(network)
            with torch.inference_mode():
                predicted = torch.cat(
                    [average(inputs(rows, None)) for rows in np.array_split(stopping, 1 + len(stopping) // 256)]
                )
            history.append(loss_of(predicted, stopping).item())
            if schedule.record(history[-1]):
                best = to_arrays(average.module)
    if best is None:
        raise FloatingPointError(
            f"Training with seed {seed} never reached a finite loss. Lower base_lr, and check the predictors "
            "for extreme values."
        )
    # The output layer takes over the target's scale, so the stored network predicts in modelled units.
    *_, weight, bias = best
    best[weight] = (best[weight] * scale[:, None]).astype(np.float32)
    best[bias] = (best[bias] * scale + mean).astype(np.float32)
    info: dict[str, Any] = {"best_epoch": schedule.best_epoch, "epochs": schedule.epoch, "steps_per_epoch": steps}
    return Member(seed, best, info | {"stopping_loss": history, "complexity": sum(map(torch.numel, weights))})
