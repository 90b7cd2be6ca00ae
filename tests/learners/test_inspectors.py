"""Each family's short cuts and gradients, against plain predictions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xsoilcnn as xs
from xsoilcnn.cube.encoding import Channel, Encoding
from xsoilcnn.explain.blocks import derangement
from xsoilcnn.learners._torch.inspectors import IncrementalConvolution
from xsoilcnn.learners._torch.layers import initialise, load_weights, to_arrays
from xsoilcnn.learners._torch.network import Network, as_batch
from xsoilcnn.learners._torch.perceptron import build_perceptron
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.learners.protocol import Member

CHANNELS = 5
PLACES = np.zeros((4, 2))
ENCODING = Encoding((), (Channel(0, None, 0, 1),) * CHANNELS, ())

networks = st.builds(
    xs.CNN,
    windows=st.sampled_from([(1,), (7,), (1, 5), (3, 7)]),
    conv_channels=st.sampled_from([(4,), (CHANNELS,), (3, 6)]),
    use_residual=st.booleans(),
    use_se_block=st.booleans(),
    conv_padding=st.sampled_from(["same", "valid_large"]),
    gate_type=st.sampled_from(["vector_featurewise", "scalar_per_sample", "no_gate_concat"]),
    embedding_dim=st.just(4),
    embed_pool=st.sampled_from(["gap", "flatten"]),
    context=st.sampled_from([False, (3,), (9,)]),
)


def inspected(learner, network, seed=0):
    """The family's inspector, the plain one, and patches with gaps; for the second target of two members."""
    rng = np.random.default_rng(seed)
    members = []
    for member in range(2):
        initialise(network, torch.Generator().manual_seed(member))
        if getattr(network, "context", None):
            network.context.fit_ramps(rng.normal(size=(50, network.context.low.shape[1])), np.ones(CHANNELS, bool))
        arrays = to_arrays(network)
        shifted = {k: 2 * v if v.ndim > 1 else v + np.float32(rng.uniform(0, 0.3, v.shape)) for k, v in arrays.items()}
        members.append(Member(member, {k: v if arrays[k].dtype.kind == "f" else arrays[k] for k, v in shifted.items()}))
    parts = learner, members, learner.engine(members, CHANNELS, 2), ENCODING, 2, 1
    side = learner.used_windows[-1]
    cells = rng.normal(size=(4, side, side, CHANNELS)).astype("float32")
    return learner.inspector()(*parts), Inspector(*parts), cells * (rng.random(cells.shape) > 0.1)


@settings(max_examples=12)
@given(networks, st.integers(0, 100))
def test_changing_few_channels_equals_full_passes(config, seed):
    fast, plain, cells = inspected(config, Network(config.architecture, CHANNELS, 2), seed)
    other = np.random.default_rng(seed).normal(size=cells.shape).astype("float32") * (cells != 0)
    sets = [np.array(channels, int) for channels in ([2], [0, 4], [], [0, 1, 2, 3], [2])]
    actual = list(fast.predict_changed(cells, PLACES, [(channels, other[..., channels]) for channels in sets]))
    expected = [plain.predict(np.where(np.isin(range(CHANNELS), channels), other, cells), PLACES) for channels in sets]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_only_convolutions_of_the_input_take_the_short_cut():
    original = torch.randn(2, 3, 5, 5)
    weight = torch.randn(4, 3, 3, 3)
    changed = original + 1
    mode = IncrementalConvolution(original, changed)
    mode.channels = torch.tensor([1])
    with mode:
        direct = torch.conv2d(changed, weight, None)
        indirect = torch.conv2d(changed.tanh(), weight, None)
    only_one = original + torch.tensor([0, 1, 0])[:, None, None]
    torch.testing.assert_close(direct, torch.conv2d(only_one, weight))
    torch.testing.assert_close(indirect, torch.conv2d(changed.tanh(), weight))


@settings(max_examples=8)
@given(networks)
def test_a_cnns_gradients_are_the_plain_networks(config):
    network = Network(config.architecture, CHANNELS, 2)
    fast, _, cells = inspected(config, network)
    for member, actual in zip(fast.members, fast.gradients(cells), strict=True):
        leaf = as_batch(cells).clone().requires_grad_()
        load_weights(network, member.arrays)(leaf)[:, 1].sum().backward()
        np.testing.assert_allclose(actual, leaf.grad.permute(0, 2, 3, 1), rtol=1e-3, atol=1e-6)


def test_an_mlps_gradients_are_its_finite_differences():
    config = xs.MLP(hidden=(6,), windows=(3, 5))
    fast, plain, cells = inspected(config, build_perceptron(3 * CHANNELS, config.hidden, 2, config.dropout))
    step = 1e-3 * np.random.default_rng(1).normal(size=cells.shape).astype("float32") * (cells != 0)
    expected = (plain.predict(cells + step, PLACES) - plain.predict(cells - step, PLACES)) / 2
    actual = [(gradient * step).sum(axis=(1, 2, 3)) for gradient in fast.gradients(cells)]
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=2e-6)


@pytest.mark.parametrize(
    "config",
    [
        xs.CNN((1, 5), (4,), embedding_dim=4),
        xs.CNN((5,), (4,), embedding_dim=4, context=(5,)),
        xs.MLP(hidden=(6,), windows=(5,)),
    ],
)
def test_a_window_reads_its_donor_while_the_other_does_not(config):
    if isinstance(config, xs.CNN):
        network = Network(config.architecture, CHANNELS, 2)
    else:
        network = build_perceptron(2 * CHANNELS, config.hidden, 2, config.dropout)
    fast, plain, first = inspected(config, network)
    second = first[::-1].copy()
    crossed = fast.predict_window_from(first, PLACES, second, 1)
    np.testing.assert_allclose(crossed, fast.predict_window_from(second, PLACES, first, 5), atol=1e-5)
    np.testing.assert_allclose(
        fast.predict_window_from(first, PLACES, first, 5), plain.predict(first, PLACES), atol=1e-5
    )
    assert np.abs(crossed - plain.predict(first, PLACES)).max() > 1e-3


def test_the_gate_and_norms_are_the_networks():
    config = xs.CNN((1, 5), (4,), embedding_dim=4)
    network = Network(config.architecture, CHANNELS, 2)
    fast, _, cells = inspected(config, network)
    actual = fast.internals(cells)
    network = load_weights(network, fast.members[1].arrays)
    with torch.no_grad():
        small = network.branches[0](as_batch(cells)[..., 2:3, 2:3])
        large = network.branches[1](as_batch(cells))
        gate = network.gate(torch.cat([small, large, (small - large).abs(), small * large], 1))
    for name, expected in {"gate": gate.mean(1), "norm_1": small.norm(dim=1), "norm_5": large.norm(dim=1)}.items():
        np.testing.assert_allclose(actual[name][1], expected, rtol=1e-4)


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=30), st.integers(0, 100))
def test_every_row_donates_once_within_its_stratum_and_never_to_itself(labels, seed):
    strata = np.array(labels)
    donors = derangement(strata, np.random.default_rng(seed))
    assert sorted(donors) == list(range(len(strata)))
    assert (strata[donors] == strata).all()
    stays = [label < 0 or labels.count(label) == 1 for label in labels]
    assert (donors == np.arange(len(strata))).tolist() == stays
