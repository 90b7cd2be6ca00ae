"""The multilayer perceptron. Its network is in `_torch`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.neural import NeuralLearner, usable_batch_sizes
from xsoilcnn.learners.protocol import Member, map_cost
from xsoilcnn.learners.tabular import TablePredictor, TabularLearner

PREDICTION_BATCH_ROWS = 2048


@dataclass(frozen=True)
class MLP(TabularLearner, NeuralLearner):
    """A fully connected network on centre values and window means.

    Parameters
    ----------
    hidden : tuple of int, default (128, 64)
        The width of each hidden layer, which is linear, batch norm, ReLU and dropout.
    dropout : float, default 0.2
        The dropout rate after each hidden layer.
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
    features : str or tuple of str, default ("centre", "window_mean")
        "centre" for the cell's own values, "window_mean" for their means over each window, or both.
    windows : int or tuple of int, optional
        The windows to average over. By default, all that the samples hold.
    """

    family: ClassVar[str] = "mlp"

    hidden: tuple[int, ...] = (128, 64)
    dropout: float = 0.2

    def __post_init__(self) -> None:
        TabularLearner.__post_init__(self)
        NeuralLearner.__post_init__(self)
        self._set_fields(
            hidden=tuple(as_integer("hidden", width) for width in np.ravel(self.hidden)),
            dropout=as_float("dropout", self.dropout, below=1),
        )

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        return {
            "hidden": [(128, 64), (256, 128), (512, 256), (512, 256, 128)],
            "dropout": [0.0, 0.1, 0.2, 0.3, 0.4],
            "base_lr": [1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 3e-3],
            "batch_size": usable_batch_sizes([64, 128, 256], n_train),
        }

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        import torch

        from xsoilcnn.learners._torch.layers import count_linear_work
        from xsoilcnn.learners._torch.perceptron import build_perceptron
        from xsoilcnn.learners._torch.training import train_network

        table = self.table(patches)

        def inputs(rows: np.ndarray, _rng: np.random.Generator | None) -> tuple[torch.Tensor]:
            return (torch.from_numpy(table[rows]).to(patches.device),)

        network = build_perceptron(table.shape[1], self.hidden, targets.shape[1], self.dropout)
        member = train_network(self, network, inputs, targets, groups, seed, patches.device)
        return replace(member, info=member.info | {"map_cost": map_cost(*count_linear_work(network))})

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        import torch

        from xsoilcnn._core.tensors import torch_task
        from xsoilcnn.learners._torch.perceptron import load_perceptron

        with torch_task():
            networks = [load_perceptron(member.arrays) for member in members]

        def predict(table: np.ndarray) -> np.ndarray:
            with torch_task(), torch.inference_mode():
                batches = torch.from_numpy(table).split(PREDICTION_BATCH_ROWS)
                predictions = [torch.cat([network(batch) for batch in batches]) for network in networks]
                return torch.stack(predictions).numpy()

        return predict

    def inspector(self) -> type:
        from xsoilcnn.learners._torch.inspectors import MLPInspector

        return MLPInspector
