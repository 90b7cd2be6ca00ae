"""The kinds of target that a recipe's scales imply."""

import numpy as np
import pytest

from xsoilcnn.evaluation.metrics import METRICS
from xsoilcnn.targets.kinds import DEFAULT_BANDS, Composition, Continuous, TargetSet
from xsoilcnn.targets.scales import Transform

# Sand, carbon and clay, each at two depths.
MIXED = TargetSet(tuple("abcdef"), ("logit", "logit", "log", "log", "logit", "logit"), n_depths=2)


def test_each_depth_has_a_composition_and_other_targets_stand_alone():
    log = Transform("log")
    assert MIXED.kinds == (Continuous((2,), log), Continuous((3,), log), Composition((0, 4)), Composition((1, 5)))
    assert MIXED.kind_of(5) == Composition((1, 5))
    assert MIXED.n_outputs == 6
    assert MIXED.name == "log-ratio, log"


def test_decoding_undoes_encoding_and_keeps_to_the_clamps():
    observed = np.array([[30, 10, 2, 50, 70, 90], [55, 99, 0.5, 4, 45, 1]])
    decoded = MIXED.decode(MIXED.encode(observed)[None], [(0, 10)] * 6)
    medians = np.column_stack([statistics["median"] for statistics in decoded])
    observed[0, 3] = 10
    np.testing.assert_allclose(medians, observed, rtol=1e-5)


@pytest.mark.parametrize(
    ("scales", "is_smeared"), [((None, None), False), ((None, "log"), True), (("logit",) * 2, True)]
)
def test_the_default_bands_have_a_smeared_mean_if_any_target_is_transformed(scales, is_smeared):
    expected = tuple(name for name in DEFAULT_BANDS if is_smeared or name != "smeared_mean")
    assert TargetSet(("a", "b"), scales).default_bands == expected


def test_metrics_relative_to_the_mean_apply_only_in_native_units():
    kind = MIXED.kind_of(2)
    assert kind.metrics() == tuple(METRICS)
    assert set(kind.metrics()) - set(kind.metrics("log")) == {"mqi", "bias_pct"}
