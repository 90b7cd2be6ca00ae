from itertools import combinations

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.utils.estimator_checks import check_estimator

import xsoilcnn as xs
from tests.helpers import read_reference
from xsoilcnn.mixtures.bic import rank_models
from xsoilcnn.mixtures.covariances import FAMILIES, count_parameters
from xsoilcnn.mixtures.hierarchy import starting_partitions
from xsoilcnn.mixtures.mixture import CentredData, Moments, run_em

CASES = ["1d", "meuse", "soilgrids", "2000x8"]
SHARED_AXES = {"EVE", "VVE"}  # Their M-step has local optima, so mclust's values are bounds.
seeds = st.integers(0, 2**16)


def blobs(seed, n=300, d=3, components=3, apart=3):
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % components
    shapes = rng.normal(size=(components, d, d)) / 3 + np.eye(d)
    noise = np.einsum("nij,nj->ni", shapes[labels], rng.normal(size=(n, d)))
    return rng.normal(0, apart, (components, d))[labels] + noise, labels


def em(rows, labels, family, tolerance=1e-5, steps=10_000):
    data = CentredData(rows)
    return run_em(data, family, Moments.from_partition(data.columns, np.asarray(labels)), tolerance, steps).mixture


def reference(shared, case):
    stored = read_reference(shared, f"mclust_{case}")
    table = pd.read_csv(shared / "reference" / stored["input"])
    return stored, (table[["log_zinc"]] if case == "1d" else table).to_numpy()


@pytest.mark.parametrize("case", CASES[:3])
def test_em_from_the_stored_start_matches_mclust(shared, case):
    stored, rows = reference(shared, case)
    for family, run in stored["em"]["runs"].items():
        start = stored["em"]["start"]
        first = em(rows, start, family, tolerance=0.0, steps=1)
        default = em(rows, start, family)
        tight = em(rows, start, family, tolerance=1e-12)
        if family in SHARED_AXES:
            assert tight.loglik >= run["loglik_tight"] - 1e-6
            continue
        assert first.loglik == pytest.approx(run["loglik_first_step"], abs=5e-3)
        assert default.loglik == pytest.approx(run["loglik_default"], abs=1e-4)
        assert tight.loglik == pytest.approx(run["loglik_tight"], abs=1e-6)
        np.testing.assert_allclose(tight.weights, run["proportions_tight"], atol=1e-4)
        np.testing.assert_allclose(tight.means.ravel(), np.ravel(run["means_tight"]), atol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_starts_tables_and_parameter_counts_match_mclust(shared, case):
    stored, rows = reference(shared, case)
    starts = starting_partitions(rows, stored["G"])
    for count, expected in stored["initial_partitions"].items():
        assert adjusted_rand_score(starts[int(count)], expected) == 1
    for family, expected in stored["BIC"].items():
        assert [count_parameters(family, count, stored["d"]) for count in stored["G"]] == stored["n_parameters"][family]
        for count, bic in zip(stored["G"], expected, strict=True):
            if bic is not None and family not in SHARED_AXES:
                assert em(rows, starts[count], family).bic == pytest.approx(bic, abs=0.05)


@pytest.mark.parametrize("case", CASES)
def test_the_best_model_is_no_worse_than_mclusts(shared, case):
    stored, rows = reference(shared, case)
    search = xs.MixtureSearch().fit(rows)
    assert list(search.bic_) == list(stored["BIC"])
    assert search.bic_.loc[search.n_components_, search.family_] == search.bic_.max(axis=None)
    assert search.bic_.max(axis=None) >= stored["best"]["BIC"] - 0.5
    assert search.score_samples(rows).sum() == pytest.approx(search.loglik_, rel=1e-10)


@pytest.mark.parametrize(("family", "kind"), [("VII", "spherical"), ("VVI", "diag"), ("EEE", "tied"), ("VVV", "full")])
def test_four_families_reach_scikit_learns_optimum(family, kind):
    rows, _ = blobs(3, 700, 6)
    ours = xs.MixtureSearch(3, family, tol=1e-13).fit(rows)
    theirs = GaussianMixture(3, covariance_type=kind, reg_covar=0, tol=1e-12, means_init=ours.means_, random_state=0)
    assert ours.bic_.loc[3, family] == pytest.approx(-theirs.fit(rows).bic(rows), abs=1e-5)
    np.testing.assert_allclose(ours.predict_proba(rows), theirs.predict_proba(rows), atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_m_step_obeys_its_constraints_and_cannot_be_nudged_higher(family):
    rows, labels = blobs(5, 200, 4)
    covariances = em(rows, labels, family, steps=1).covariances
    volumes = np.linalg.det(covariances) ** 0.25
    shapes = np.linalg.eigvalsh(covariances) / volumes[:, None]
    commute = all(np.allclose(a @ b, b @ a) for a, b in combinations(covariances, 2))
    assert np.allclose(volumes, volumes[0]) == (family[0] == "E")
    assert np.allclose(shapes, 1) == (family[1] == "I")
    assert np.allclose(shapes, shapes[0]) == (family[1] != "V")
    assert np.allclose(covariances, covariances * np.eye(4)) == (family[2] == "I")
    assert commute == (family[2] != "V")

    def likelihood(matrices):
        groups = [rows[labels == k] for k in range(3)]
        return sum(
            multivariate_normal(g.mean(axis=0), c).logpdf(g).sum() for g, c in zip(groups, matrices, strict=True)
        )

    rng = np.random.default_rng(0)
    for _ in range(10):
        # Turning all the components, or each if their axes vary, stays in the family. So does scaling likewise.
        turns = np.linalg.qr(
            np.eye(4) + 1e-3 * (family[2] != "I") * rng.normal(size=(1 + 2 * (family[2] == "V"), 4, 4))
        )
        turns = turns.Q * np.sign(np.einsum("kii->ki", turns.R))[:, None]
        sizes = 1 + 1e-3 * rng.normal(size=(1 + 2 * (family[0] == "V"), 1, 1))
        assert likelihood(sizes * turns @ covariances @ turns.mT) < likelihood(covariances)


@given(seeds, st.sampled_from(FAMILIES), st.integers(2, 9))
def test_the_likelihood_never_falls_and_is_scipys(seed, family, d):
    rows, _ = blobs(seed, 270, d, apart=1)
    labels = np.random.default_rng(seed).permutation(270) % 3
    fits = [em(1e4 + rows, labels, family, 0.0, steps) for steps in range(1, 6)]
    assert (np.diff([fit.loglik for fit in fits]) > -1e-7).all()
    last = fits[-1]
    joint = [multivariate_normal(m, c).logpdf(1e4 + rows) for m, c in zip(last.means, last.covariances, strict=True)]
    joint = np.log(last.weights)[:, None] + joint
    membership = last.membership(1e4 + rows.T)
    assert last.loglik == pytest.approx(logsumexp(joint, axis=0).sum(), rel=1e-10)
    np.testing.assert_allclose(membership.log_density, logsumexp(joint, axis=0), atol=1e-8)
    np.testing.assert_allclose(membership.posterior, np.exp(joint - logsumexp(joint, axis=0)), atol=1e-9)
    np.testing.assert_array_equal(membership.component, joint.argmax(axis=0))


@given(seeds, st.integers(2, 3))
def test_the_hierarchy_is_the_greedy_one(seed, d):
    rows = blobs(seed, 12, d)[0][np.r_[:12, 0, 0, 5]]
    left, singular, _ = np.linalg.svd((rows - rows.mean(axis=0)) / rows.std(axis=0, ddof=1), full_matrices=False)
    points = left * np.sqrt(singular)

    def term(members):
        n = len(members)
        scatter = np.cov(points[members].T, bias=True) * n
        return n * np.log(np.linalg.det(scatter / n) + (scatter.trace() + np.mean(points**2)) / n)

    labels = np.r_[:12, 0, 0, 5]
    ours = starting_partitions(rows, range(1, 14))
    assert max(ours) == 12
    for count in range(11, 1, -1):
        groups = {label: np.flatnonzero(labels == label) for label in set(labels)}
        terms = {label: term(members) for label, members in groups.items()}
        a, b = min(
            combinations(groups, 2), key=lambda p: term(np.r_[groups[p[0]], groups[p[1]]]) - terms[p[0]] - terms[p[1]]
        )
        labels[labels == b] = a
        assert len(set(zip(ours[count], labels, strict=True))) == count


@pytest.mark.field_case(30)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("degrees", [0, 45])
def test_two_parallel_elongated_clusters_are_two_zones(seed, degrees):
    side = np.arange(300) % 2
    angle = np.radians(degrees)
    rows = np.random.default_rng(seed).normal(size=(300, 2)) * [10, 0.25] + np.outer(side, [0, 2])
    search = xs.MixtureSearch(range(1, 5))
    labels = search.fit_predict(rows @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    assert search.n_components_ == 2
    assert adjusted_rand_score(labels, side) > 0.98


def test_the_order_of_rows_and_the_threads_make_no_difference():
    rows, labels = blobs(1, 2300, 2, apart=9)
    search = xs.MixtureSearch(range(2, 5), ["EII", "VVV"])
    first = search.fit(rows).bic_
    assert adjusted_rand_score(search.labels_, labels) > 0.95
    with dask.config.set(scheduler="threads", num_workers=2):
        pd.testing.assert_frame_equal(search.fit(rows[::-1]).bic_, first, rtol=1e-9)


def test_singular_fits_are_missing_and_never_win():
    rows = np.r_[np.random.default_rng(0).normal(size=(80, 2)), np.full((30, 2), 9.0)]
    search = xs.MixtureSearch([1, 2]).fit(rows)
    assert search.bic_.loc[2].filter(like="V").drop(["EEV", "EVE", "EVI", "EVV"]).isna().all()
    assert search.n_components_ == 2
    assert np.linalg.eigvalsh(search.covariances_).min() > 0.1
    for flat in (np.c_[rows[:80], rows[:80].sum(axis=1)], np.c_[rows[:80], np.full(80, 0.1)]):
        assert xs.MixtureSearch(1).fit(flat).bic_.loc[1, "EEE":].isna().all()
    with pytest.raises(ValueError, match=r"Every fit of 2 component.* in 'VVV' is singular"):
        xs.MixtureSearch(2, "VVV").fit(rows)


@pytest.mark.parametrize("seed", range(3))
def test_components_do_not_settle_on_rounded_values(seed):
    rng = np.random.default_rng(seed)
    rows = np.c_[rng.normal(5.3, 0.08, 500).round(1), rng.normal(1.25, 0.07, 500).round(2)]
    assert xs.MixtureSearch().fit((rows - rows.mean(axis=0)) / rows.std(axis=0)).n_components_ == 1


def test_few_rows_leave_gaps_in_the_table():
    rows = np.random.default_rng(0).normal(size=(5, 6))
    search = xs.MixtureSearch().fit(rows)
    assert list(search.bic_) == list(FAMILIES[:6])
    assert search.bic_.loc[3:].isna().all(axis=None)
    with pytest.raises(ValueError, match="more than 7 distinct rows, and the data have 5"):
        xs.MixtureSearch(7).fit(rows)


def test_one_feature_has_two_families_and_any_ties():
    values = np.random.default_rng(0).normal([0, 20], [1, 4], (100, 2)).reshape(-1, 1)
    search = xs.MixtureSearch().fit(values)
    assert (list(search.bic_), search.family_, search.n_components_) == (["E", "V"], "V", 2)
    assert list(xs.MixtureSearch(2, ["EII", "EEE", "VVV"]).fit(values).bic_) == ["E", "V"]
    tied = np.r_[np.zeros(50), 1, 2, 3, np.full(50, 4)][:, None]
    partitions = starting_partitions(tied, range(4, 8))
    assert {count: len(set(labels)) for count, labels in partitions.items()} == {4: 4, 5: 5}


def test_one_component_in_two_spellings_is_one_model():
    bic = pd.DataFrame({"EII": [-5, -9], "VII": [-5, np.nan], "VVV": [-8, -7]}, [1, 2])
    assert rank_models(bic).to_dict() == {(1, "EII"): -5, (2, "VVV"): -7, (1, "VVV"): -8, (2, "EII"): -9}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": []}, "No number of components"),
        ({"n_components": [0, 1]}, "at least 1, not 0"),
        ({"families": "vvv"}, "Did you mean 'VVV'"),
        ({"families": "E"}, "Unknown covariance family 'E'"),
        ({"families": []}, "families is empty"),
        ({"tol": 0}, "tol must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        xs.MixtureSearch(**options).fit(blobs(0)[0])


def test_scikit_learns_estimator_checks_pass():
    results = check_estimator(xs.MixtureSearch(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35
