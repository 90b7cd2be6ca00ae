"""The network of the multilayer perceptron, which maps (n_samples, n_features) to (n_samples, n_targets)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from torch import nn

from xsoilcnn.learners._torch.layers import Dropout, Linear, load_weights


def build_perceptron(n_features: int, hidden: Sequence[int], n_targets: int, dropout: float) -> nn.Sequential:
    """Return an untrained network whose hidden layers are each linear, batch norm, ReLU and dropout."""
    widths = (n_features, *hidden)
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(widths):
        layers += [Linear(n_in, n_out), nn.BatchNorm1d(n_out), nn.ReLU(), Dropout(dropout)]
    return nn.Sequential(*layers, Linear(widths[-1], n_targets))


def load_perceptron(arrays: Mapping[str, np.ndarray]) -> nn.Sequential:
    """Return the network that has these trained weights, ready to predict. Their shapes give its widths."""
    # Only the linear layers have matrices, and each is named by its position, as in "4.weight".
    shape_by_position = {}
    for name, values in arrays.items():
        if values.ndim == 2:
            position = int(name.partition(".")[0])
            shape_by_position[position] = values.shape
    shapes = [shape_by_position[position] for position in sorted(shape_by_position)]
    n_features = shapes[0][1]
    *hidden, n_targets = (n_out for n_out, _ in shapes)
    network = build_perceptron(n_features, hidden, n_targets, dropout=0.0)
    return load_weights(network, arrays)
