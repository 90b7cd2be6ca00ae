"""The table of bands, and the work and the weight that each band costs."""

import pickle

import numpy as np
import pytest

from xsoilcnn.api.model import fitted_model_of
from xsoilcnn.applicability.assessment import MEASURES
from xsoilcnn.bands import band_kinds
from xsoilcnn.bands.band_kinds import BAND_KINDS, SeedStatistic, mean_band_names, parse_band_name
from xsoilcnn.bands.band_set import Needs
from xsoilcnn.bands.catalogue import model_bands

NAMES = [kind.name for kind in BAND_KINDS]


def test_each_row_of_the_table_answers_to_its_name():
    assert [parse_band_name(name)[0] for name in NAMES] == BAND_KINDS
    assert set(MEASURES) <= set(NAMES)


def test_totals_prefer_a_smeared_mean():
    smeared = ["smeared_mean", "smeared_mean_total", "smeared_mean_level", "smeared_mean_global"]
    assert mean_band_names() == [*smeared, "ensemble_mean", "ensemble_median"]


def test_one_new_row_gives_a_new_band(monkeypatch, cube, model):
    row = SeedStatistic("ensemble_range", "range of the seeds", lambda seeds: seeds["max"] - seeds["min"])
    monkeypatch.setattr(band_kinds, "BAND_KINDS", [*BAND_KINDS, row])
    maps = cube.dsm.predict(model, bands=["ensemble_range", "ensemble_min", "ensemble_max"]).compute()
    assert maps.ensemble_range.max() > 0
    np.testing.assert_allclose(maps.ensemble_range, maps.ensemble_max - maps.ensemble_min, atol=1e-5)
    assert maps.ensemble_range.long_name == "soc: range of the seeds"
    assert maps.ensemble_range.units == "g kg-1"


def work_done_for(band_set, fitted):
    """Compute the bands at four made-up cells, and list what they asked for."""
    work = []

    def predict(ensemble):
        work.append(Needs.MEMBERS)
        return np.ones((len(ensemble.members), 4, 1), np.float32)

    def centres():
        work.append(Needs.REFERENCE_ROWS)
        return np.full((4, len(fitted.recipe.predictors)), 10, np.float32)

    def locate():
        work.append(Needs.PLACES)
        return np.zeros((4, 2))

    assert np.isfinite(band_set.compute(np.ones(4, bool), predict, centres, locate)).all()
    return work


@pytest.mark.parametrize("name", [*NAMES, "pi90_cv_constant_upper"])
def test_a_band_does_only_the_work_that_it_declares(model, name):
    fitted = fitted_model_of(model)
    band_set = model_bands(fitted, name)
    declared = {need for need in (Needs.MEMBERS, Needs.REFERENCE_ROWS, Needs.PLACES) if need in band_set.bands[0].needs}
    assert set(work_done_for(band_set, fitted)) == declared


def test_all_bands_share_one_prediction_and_one_search(model):
    fitted = fitted_model_of(model)
    assert work_done_for(model_bands(fitted, NAMES), fitted) == [Needs.MEMBERS, Needs.REFERENCE_ROWS, Needs.PLACES]


@pytest.mark.parametrize(("names", "is_sent"), [(["di", "aoa", "valid_mask"], False), (["di", "ensemble_sd"], True)])
def test_members_travel_only_for_a_band_that_needs_them(model, names, is_sent):
    fitted = fitted_model_of(model)
    largest_array = max(fitted.final.members[0].arrays.values(), key=np.size)
    assert (largest_array.tobytes() in pickle.dumps(model_bands(fitted, names))) == is_sent


@pytest.mark.parametrize(
    ("names", "is_sent"),
    [
        (["ensemble_median", "smeared_mean_global", "pi90_cv_constant_upper", "valid_mask"], False),
        (["pi90_upper"], True),
    ],
)
def test_reference_rows_travel_only_for_a_band_that_needs_them(model, names, is_sent):
    fitted = fitted_model_of(model)
    reference = fitted.primary_cv.dissimilarity.reference
    assert (reference.tobytes(order="A") in pickle.dumps(model_bands(fitted, names))) == is_sent
