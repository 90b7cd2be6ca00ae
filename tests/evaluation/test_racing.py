import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import sem, ttest_rel
from sklearn.dummy import DummyRegressor

import xsoilcnn as xs
from tests.helpers import TINY
from xsoilcnn.evaluation.ranking import hopeless_configs, race_rounds

FOLDS = xs.SpatialCV(k=4)
FORESTS = [xs.RandomForest(8, min_samples_leaf=size) for size in (1, 2, 3, 60, 70)]


@given(st.integers(1, 12), st.integers(1, 6))
def test_the_rounds_hold_every_fit_once_and_every_fold_first(n_folds, n_seeds):
    order = [fit for fits in race_rounds(n_folds, n_seeds) for fit in fits]
    assert sorted(order) == list(np.ndindex(n_folds, n_seeds))
    assert [fold for fold, _ in order[:n_folds]] == list(range(n_folds))


@given(st.integers(2, 9), st.integers(0, 999))
def test_between_two_it_is_the_paired_t_test(folds, seed):
    gains = np.random.default_rng(seed).normal([[1], [0]], 1, (2, folds))
    beyond_one_se = np.ptp(gains.mean(axis=1)) > sem(gains[gains.mean(axis=1).argmax()])
    assert bool(hopeless_configs(pd.DataFrame(gains))) == (ttest_rel(*gains).pvalue < 0.1 and beyond_one_se)


def test_the_best_configuration_is_seldom_stopped():
    rng = np.random.default_rng(0)
    truth = np.linspace(0, -0.2, 12)[:, None]
    stopped = [
        hopeless_configs(pd.DataFrame(truth + rng.normal(0, 0.1, 2) + rng.normal(0, 0.03, (12, 2)))) for _ in range(200)
    ]
    assert np.mean([0 in configs for configs in stopped]) < 0.03
    assert np.mean([11 in configs for configs in stopped]) > 0.8


def test_equal_configurations_are_seldom_stopped():
    rng = np.random.default_rng(0)
    assert np.mean([len(hopeless_configs(pd.DataFrame(rng.normal(size=(30, 3))))) / 30 for _ in range(100)]) < 0.05


def test_a_race_stops_the_hopeless_and_changes_no_other_score(samples):
    raced, whole = (samples.dsm.train(FORESTS, resampling=FOLDS, n_seeds=2, race=race) for race in (True, False))
    assert len(whole.scores) == 5 * 4 * 2
    assert not whole.summary.stopped.any()
    assert raced.scores.groupby("config").size()[["cfg_004", "cfg_005"]].tolist() == [2, 2]
    finished = raced.summary[~raced.summary.stopped]
    pd.testing.assert_series_equal(finished.ccc, whole.summary.ccc[finished.index])
    assert raced.summary[raced.summary.stopped][["rank", "ccc"]].isna().all(axis=None)
    assert raced.chosen == whole.chosen
    with pytest.raises(ValueError, match="race=False"):
        raced.finalize(select="cfg_005")


def test_families_race_apart_and_a_resumed_race_can_be_completed(tmp_path, samples):
    def train(race):
        models = [*FORESTS, DummyRegressor()]
        return samples.dsm.train(models, resampling=FOLDS, n_seeds=2, output_dir=tmp_path, race=race)

    first = train(True)
    assert first.summary.stopped[["cfg_005", "cfg_006"]].tolist() == [True, False]
    pd.testing.assert_frame_equal(train(True).summary, first.summary)
    assert train(False).summary["rank"].notna().all()
    pd.testing.assert_frame_equal(train(True).summary, first.summary)


def test_the_summary_ranks_mapping_costs(samples):
    padded = TINY.changed({"conv_padding": "same"})
    models = [TINY, padded, xs.RandomForest(8), xs.RandomForest(80), xs.MLP(max_epochs=1), DummyRegressor()]
    cost = samples.dsm.train(models, resampling=xs.SpatialCV(k=2), n_seeds=1).summary.map_cost.sort_index().to_numpy()
    assert 0 < cost[0] < cost[1]
    assert cost[3] == pytest.approx(10 * cost[2], rel=0.1)
    assert cost[4] > 0
    assert np.isnan(cost[5])
