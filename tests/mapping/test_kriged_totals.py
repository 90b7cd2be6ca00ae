"""Intervals of totals for a model that kriges its residuals."""

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import fitted_model, on_grid, quick_fit
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.mapping.totals import error_field
from xsoilcnn.targets.scales import Transform
from xsoilcnn.uncertainty.aggregation import ErrorField, KrigingRows
from xsoilcnn.uncertainty.block_kriging import KrigedField
from xsoilcnn.uncertainty.block_moments import block_sums
from xsoilcnn.uncertainty.variogram import Variogram

SIDE = 36
CELLS = np.indices((SIDE, SIDE)).reshape(2, -1).T.astype(float)
COVARIANCE = np.exp(-cdist(CELLS, CELLS) / 3) + 0.1 * np.eye(len(CELLS))
VARIOGRAM = Variogram(pd.DataFrame(), 0.2, np.array([0.5, 0.5]), np.array([2.0, 9.0]), "z")


def sums_of(cells, block_side=2):
    _, blocks = np.unique(cells // block_side, axis=0, return_inverse=True)
    return block_sums(blocks.ravel(), blocks.max() + 1, np.ones(len(cells)), cells)


def ordinary_kriging(among_profiles, with_targets):
    """The weights, of shape (n_profiles, n_targets)."""
    system = np.pad(among_profiles, (0, 1), constant_values=1)
    system[-1, -1] = 0
    return np.linalg.solve(system, np.pad(with_targets, [(0, 1), (0, 0)], constant_values=1))[:-1]


def exact_variance(variogram, cells, profiles):
    points = np.vstack([cells, profiles])
    covariance = -variogram(cdist(points, points))
    np.fill_diagonal(covariance, 0)
    n_cells = len(cells)
    with_region = covariance[n_cells:, :n_cells].mean(axis=1, keepdims=True)
    weights = ordinary_kriging(covariance[n_cells:, n_cells:], with_region)
    signed = np.append(np.full(n_cells, 1 / n_cells), -weights)
    return signed @ covariance @ signed


@pytest.mark.parametrize(("n_profiles", "most"), [(1, 1.05), (60, 1.05), (1200, 1.5)])
@pytest.mark.parametrize("side", [1, 6, SIDE])
def test_groups_give_the_variance_of_block_kriging_from_every_profile(n_profiles, most, side):
    profiles = np.random.default_rng(0).uniform(0, [SIDE, 0.7 * SIDE], (n_profiles, 2))
    # Some places have a second date.
    profiles = np.vstack([profiles, profiles[::5]])
    cells = CELLS[CELLS.max(axis=1) < side]
    origin = np.array([5e5, 5e5])
    variance = KrigedField(VARIOGRAM, profiles + origin).variance(sums_of(cells + origin))
    assert 0.97 < variance / exact_variance(VARIOGRAM, cells, profiles) < most


def test_a_region_across_the_date_line_is_kriged_from_both_sides():
    variogram = Variogram(pd.DataFrame(), 0.2, np.ones(1), np.array([3e5]), "z")
    longitudes, latitudes = np.random.default_rng(0).uniform([170, 50], [190, 70], (80, 2)).T
    profiles = Space.on_sphere((longitudes + 180) % 360 - 180, latitudes)
    cells = Space.on_sphere(*(CELLS / 6 + [177, 57]).T)
    variance = KrigedField(variogram, profiles).variance(sums_of(cells, 30_000))
    assert variance == pytest.approx(exact_variance(variogram, cells, profiles), rel=0.05)


def test_far_profiles_of_a_vast_survey_do_not_crowd_out_the_near_ones():
    rng = np.random.default_rng(0)
    near = rng.uniform(0, SIDE, (150, 2))
    profiles = np.vstack([near, rng.uniform(100, 5000, (250_000, 2))])
    cells = CELLS[(np.abs(CELLS - 18) < 5).all(axis=1)]
    variance = KrigedField(VARIOGRAM, profiles).variance(sums_of(cells))
    assert variance == pytest.approx(exact_variance(VARIOGRAM, cells, near), rel=0.03)


def krige(values, seen, targets):
    return values[seen] @ ordinary_kriging(COVARIANCE[np.ix_(seen, seen)], COVARIANCE[np.ix_(seen, targets)])


@pytest.mark.parametrize("transform", [Transform(), Transform("log")], ids=["plain", "skewed"])
def test_intervals_cover_sampled_and_unsampled_regions_alike(transform):
    rng = np.random.default_rng(0)
    everywhere = np.arange(len(CELLS))
    regions = (CELLS // 9 @ [4, 1]).astype(int)
    folds = np.arange(150) % 5
    covered = []
    for field in (0.6 * np.linalg.cholesky(COVARIANCE) @ rng.normal(size=(len(CELLS), 50))).T:
        # Regions 0 to 7 are sampled, and 12 to 15 lie far from them.
        seen = rng.choice(np.flatnonzero(regions < 8), 150, replace=False)
        before = np.array([field[seen[folds != fold]].mean() for fold in range(5)])[folds]
        after = np.empty(150)
        for fold in range(5):
            after[folds == fold] = krige(field, seen[folds != fold], seen[folds == fold])
        truth = transform.inverse(field)
        weights = ordinary_kriging(COVARIANCE[np.ix_(seen, seen)], COVARIANCE[seen])
        point_variance = COVARIANCE[0, 0] + (weights * (COVARIANCE[np.ix_(seen, seen)] @ weights)).sum(axis=0)
        point_variance -= 2 * (weights * COVARIANCE[seen]).sum(axis=0)
        smearing = 0.6**2 * point_variance / 2 if transform.name else 0
        means = transform.inverse(krige(field, seen, everywhere) + smearing)
        rows = KrigingRows(transform.inverse(before), transform.inverse(after), CELLS[seen])
        errors = ErrorField.fit(CELLS[seen], truth[seen], rows.after, folds, transform, (-np.inf, np.inf), "z", rows)
        for region in [0, 2, 5, 7, 12, 13, 14, 15]:
            inside = regions == region
            sums = block_sums(np.arange(81), 81, errors.size(means[inside]), CELLS[inside])
            lower, upper = errors.bounds(means[inside].mean(), errors.standard_error(sums, 81), 0.9)
            covered.append(lower <= truth[inside].mean() <= upper)
    sampled, unsampled = np.reshape(covered, (-1, 2, 4)).mean(axis=(0, 2))
    assert 0.85 <= sampled <= 0.97
    assert 0.82 <= unsampled <= 0.95


def test_only_a_kriged_map_is_surer_where_the_profiles_are(tmp_path):
    rng = np.random.default_rng(1)
    cube = on_grid({"noise": rng.normal(size=(SIDE, SIDE))})
    soil = (np.linalg.cholesky(COVARIANCE) @ rng.normal(size=len(CELLS))).reshape(SIDE, SIDE)
    rows, columns = np.divmod(rng.choice(SIDE**2 // 2, 200, replace=False), SIDE)
    points = pd.DataFrame({"x": cube.x[columns], "y": cube.y[rows], "soc": 20 + soil[rows, columns]})
    squares = [shapely.box(*cube.isel(y=slice(top, top + 8), x=slice(14, 22)).rio.bounds()) for top in (5, SIDE - 8)]

    def widths(model):
        table = cube.dsm.predict(model, bands="ensemble_median", probe=False).dsm.totals(squares, model)
        return (table.mean_upper - table.mean_lower).to_numpy()

    options = {"crs": cube.rio.crs, "resampling": xs.RandomCV(k=3, test_frac=0)}
    kriged = quick_fit(cube, points, model=xs.Stack(members={"ridge": Ridge()}), **options)
    unkriged = quick_fit(cube, points, model=xs.Stack(members={"ridge": Ridge()}, kriging=False), **options)
    sampled, unsampled = widths(kriged)
    assert unsampled > 2 * sampled
    assert widths(unkriged)[0] > 2 * sampled
    assert kriged.variogram().subject == "residuals of soc before kriging"
    assert not isinstance(error_field(fitted_model(unkriged), 0).fields[0], KrigedField)
    kriged.save(tmp_path / "model")
    np.testing.assert_allclose(widths(xs.load_model(tmp_path / "model")), [sampled, unsampled])
