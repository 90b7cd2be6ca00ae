import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

import xsoilcnn as xs
from xsoilcnn.learners._torch.layers import Dropout, initialise
from xsoilcnn.learners._torch.network import Network
from xsoilcnn.learners._torch.training import turn_randomly
from xsoilcnn.learners.neural import Schedule, stopping_rows

PUBLISHED = xs.CNN((15,), (64, 128), True, False, "valid_large", embedding_dim=256, embed_pool="gap")


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 340_225),
        ({"windows": (3, 9), "embed_pool": "flatten", "embedding_dim": 384, "gate_type": "no_gate_concat"}, 2_425_217),
        (
            {"windows": (9, 15), "conv_channels": (64, 128, 128), "embedding_dim": 384}
            | {"use_se_block": True, "gate_type": "vector_featurewise", "conv_padding": "same"},
            1_891_217,
        ),
    ],
)
def test_published_parameter_counts(changes, count):
    assert replace(PUBLISHED, **changes).n_parameters(181) == count


@pytest.mark.parametrize("name", ["deployed", "dual", "padded", "flatten", "dual-padded"])
def test_outputs_equal_the_yardstick_network_with_the_same_weights(shared, name):
    yardstick = runpy.run_path(str(shared / "yardstick/network.py"))
    shape = yardstick["SHAPES"][name][0]
    torch.manual_seed(0)
    theirs = yardstick["Network"](shape)
    ours = Network(xs.CNN(**vars(shape)).architecture, 181, 1)
    patches = torch.randn(6, 181, theirs.window, theirs.window)
    with torch.no_grad():
        for _ in range(3):
            theirs(patches)  # moves the batch statistics
        ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
        for branch in ours.each_branch():
            if not branch.averages:
                weight = branch.embed[0].weight
                weight.copy_(weight.view(len(weight), -1, branch.side**2).transpose(1, 2).flatten(1))
        torch.testing.assert_close(ours.eval()(patches)[:, 0], theirs.eval()(patches), atol=1e-5, rtol=1e-4)


def test_one_dropout_rate_reaches_five_sites():
    def rates(dropout):
        network = Network(xs.CNN((3, 9), dropout=dropout).architecture, 4, 1)
        return [module.rate for module in network.modules() if isinstance(module, Dropout)]

    assert rates(0.2) == [0.05, 0, 0.05, 0, 0.1, 0.2, 0.1]
    assert rates({"embedding": 0.3, "head_2": 0.4}) == [0, 0.3, 0, 0.3, 0, 0, 0.4]


def test_channel_dropout_drops_whole_channels_and_keeps_the_mean():
    dropout = Dropout(0.25)
    initialise(dropout, torch.Generator().manual_seed(0))
    dropped = dropout(torch.ones(200, 50, 3, 3))
    assert (dropped == dropped[..., :1, :1]).all()
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert dropped.mean() == pytest.approx(1, abs=0.02)


def test_augmentation_draws_the_eight_symmetries():
    patch = np.arange(50, dtype="float32").reshape(5, 5, 2) + 1
    batch = np.repeat(patch[None], 400, 0)
    rng = np.random.default_rng(0)
    expected = {np.rot90(side, turns).tobytes() for side in (patch, patch[::-1]) for turns in range(4)}
    assert {drawn.tobytes() for drawn in turn_randomly(batch, rng)} == expected


def test_missing_context_does_not_drag_the_average_towards_the_mean():
    network = Network(xs.CNN((9,)).architecture, 3, 1).eval()
    initialise(network, torch.Generator().manual_seed(0))
    uniform = torch.full((1, 3, 9, 9), 2.0)
    coastal = uniform.clone()
    coastal[..., :4] = 0
    embed = network.branches[0]
    assert (embed(coastal) - embed(uniform)).norm() < 0.01 * (embed(0 * uniform) - embed(uniform)).norm()


def test_the_schedule_warms_up_halves_and_stops():
    schedule = Schedule(0.01, warmup_epochs=2, plateau_patience=2, patience=5, max_epochs=99)
    rates = []
    losses = iter([3, 2, 1] + [0.99999] * 99)
    while not schedule.is_finished:
        rates.append(schedule.learning_rate)
        schedule.record(next(losses))
    assert rates == pytest.approx([0.005005, 0.01, 0.01, 0.01, 0.01, 0.005, 0.005, 0.0025])
    assert schedule.best_epoch == 3
    assert Schedule(0.01, 0, 2, 5, 99).learning_rate == 0.01


def test_seeds_take_turns_to_stop_on_whole_groups():
    groups = np.random.default_rng(0).integers(40, size=500)
    stops = np.array([stopping_rows(groups, seed) for seed in range(42, 49)])
    assert (stops.sum(axis=0) == 1).all()
    assert all(not set(groups[rows]) & set(groups[~rows]) for rows in stops)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windows": (4,)}, "is even"),
        ({"windows": (3, 9, 15)}, "one or two windows"),
        ({"windows": (3, 9), "conv_padding": "valid"}, "leaves nothing of a window of 3"),
        ({"gate_type": "vector"}, "gate_type must be one of"),
        ({"dropout": 1}, "dropout must be"),
        ({"dropout": {"head": 0.1}}, "Unknown dropout site"),
        ({"conv_channels": ()}, "conv_channels is empty"),
        ({"max_epochs": 0}, "max_epochs must be"),
    ],
)
def test_bad_configurations(options, message):
    with pytest.raises(ValueError, match=message):
        xs.CNN(**options)
