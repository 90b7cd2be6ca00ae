"""Training one network from one seed."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from xsoilcnn.learners.cnn.augmentation import turn_randomly
from xsoilcnn.learners.cnn.engine import predict_rows
from xsoilcnn.learners.cnn.layers import initialise
from xsoilcnn.learners.cnn.network import Network, as_batch
from xsoilcnn.learners.cnn.threads import single_threaded
from xsoilcnn.learners.protocol import Member, Patches
from xsoilcnn.learners.schedule import Schedule, stopping_rows

if TYPE_CHECKING:
    from xsoilcnn.learners.cnn.config import CNN

LOSSES = {"smooth_l1": F.smooth_l1_loss, "mse": F.mse_loss, "mae": F.l1_loss}
MIN_STEPS = 4
# An epoch of a small survey is only a few steps, too few to tell a plateau from noise.
PATIENCE_EPOCHS, PATIENCE_STEPS = 8, 160


def train_network(config: "CNN", patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
    stops = stopping_rows(groups, seed)
    learning, stopping = np.flatnonzero(~stops), np.flatnonzero(stops)
    if len(learning) < 2:
        raise ValueError(
            f"Too few points: {len(targets)} rows in {len(np.unique(groups))} places cannot both train a network "
            "and stop it. Add points, or use a design that leaves more of them for training."
        )
    mean, scale = np.nanmean(targets, axis=0), np.nanstd(targets, axis=0)
    scale[scale == 0] = 1
    standard = torch.tensor((targets - mean) / scale, dtype=torch.float32)
    batch_size = max(2, min(config.batch_size, len(learning) // MIN_STEPS))
    steps = len(learning) // batch_size
    patience = config.patience or max(PATIENCE_EPOCHS, PATIENCE_STEPS // steps)
    plateau_patience = config.plateau_patience or math.ceil(patience / 3)
    schedule = Schedule(config.base_lr, config.warmup_epochs, plateau_patience, patience, config.max_epochs)
    rng = np.random.default_rng(seed)

    def loss_of(predicted: Tensor, rows: np.ndarray) -> Tensor:
        observed = standard[rows]
        measured = ~observed.isnan()
        return LOSSES[config.loss_fn](predicted[measured], observed[measured])

    with single_threaded(), torch.enable_grad():
        network = Network(config, patches.n_channels, targets.shape[1])
        # Its weights trail the network's, which evens out the last few steps' noise before an epoch is judged.
        decay = 1 - 1 / max(1, config.averaged_epochs * steps)
        average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True).eval()
        averaged = cast(Network, average.module)
        initialise(network, torch.Generator().manual_seed(seed))
        weights = list(network.parameters())
        optimiser = torch.optim.Adam(weights, weight_decay=config.weight_decay, fused=True)
        best, history = None, []
        while not schedule.finished:
            optimiser.param_groups[0]["lr"] = schedule.learning_rate
            order = rng.permutation(learning)
            for rows in order[: steps * batch_size].reshape(-1, batch_size):
                batch = patches.take(rows, network.window)
                batch = turn_randomly(batch, rng) if config.augment else batch
                optimiser.zero_grad()
                loss_of(network(as_batch(batch)), rows).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                optimiser.step()
                average.update_parameters(network)
            history.append(loss_of(predict_rows([averaged], patches, stopping)[0], stopping).item())
            if schedule.record(history[-1]):
                best = averaged.to_arrays()
    if best is None:
        raise FloatingPointError(
            f"Training with seed {seed} never reached a finite loss. Lower base_lr, and check the predictors "
            "for extreme values."
        )
    # The output layer takes over the target's scale, so the stored network predicts in modelled units.
    output = f"head.{len(network.head) - 1}"
    best[f"{output}.weight"] = (best[f"{output}.weight"] * scale[:, None]).astype(np.float32)
    best[f"{output}.bias"] = (best[f"{output}.bias"] * scale + mean).astype(np.float32)
    info = {"best_epoch": schedule.best_epoch, "epochs": schedule.epoch, "stopping_loss": history}
    return Member(seed, best, info | {"complexity": sum(tensor.numel() for tensor in weights)})
