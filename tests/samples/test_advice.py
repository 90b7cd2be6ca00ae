"""What a newcomer is told about inputs that are allowed, and seldom meant."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import quick_fit

# Other tests ignore some of these warnings.
pytestmark = pytest.mark.filterwarnings("error::xsoilcnn.XsoilcnnWarning")


def test_clean_inputs_get_no_advice(cube, points, caplog):
    model = quick_fit(cube, points, model=Ridge())
    assert not caplog.records
    assert "No skill" not in repr(model)


def test_undeclared_classes(cube, points, caplog):
    cube["use"] = (cube.geology.dims, np.unique(cube.geology, return_inverse=True)[1].reshape(cube.geology.shape) + 1)
    cube.dsm.prepare(points, "soc", windows=1, categorical="use")
    assert not caplog.records
    with pytest.warns(xs.XsoilcnnWarning, match="a few whole numbers: 'use'"):
        cube.dsm.prepare(points, "soc", windows=1)


def test_pooled_rows_are_told_unless_asked_for(cube, points, caplog):
    thrice = pd.concat([points] * 3)
    model = quick_fit(cube, thrice, model=Ridge(), depth=None)
    assert not caplog.records
    assert "360 rows at 120 places" in model.report()
    with pytest.warns(xs.XsoilcnnWarning, match="360 rows lie at 120 places"):
        cube.dsm.prepare(thrice, "soc", windows=1)


def test_a_table_that_reaches_beyond_the_rasters(cube, points):
    cube.isel(x=slice(15)).dsm.prepare(points, "soc", windows=1)
    with pytest.warns(xs.XsoilcnnWarning, match="from_table"):
        cube.isel(x=slice(15)).dsm.prepare(points.assign(**dict.fromkeys(cube, 1)), "soc", windows=1)


def test_the_gappy_layer_is_named(cube, points, caplog):
    cube.ndvi[:10] = np.nan
    cube.elevation[:3] = np.nan
    assert "'missing predictor' (most often 'ndvi')" in repr(quick_fit(cube, points, model=Ridge()))
    assert "(most often 'ndvi')" in caplog.text


def test_a_model_without_skill_says_so(cube, points):
    points["soc"] = np.random.default_rng(0).lognormal(size=len(points))
    with pytest.warns(xs.XsoilcnnWarning, match="no better than by its mean"):
        model = quick_fit(cube, points, model=xs.RandomForest(10), transform="log")
    assert model.scores.nse["soc", "cv", "log"] < 0
    assert "No skill" in repr(model)
    assert model.scores[["mqi", "bias_pct"]].isna().all(axis=1).tolist() == [False, True]


def test_samples_are_fitted_as_their_cube_would(cube, points):
    options = {"model": xs.RandomForest(10), "n_seeds": 1, "seeds": 1}
    samples = cube.dsm.prepare(points, "soc", windows=5)
    # Samples lack the cube that the default folds are matched to.
    from_samples = samples.dsm.fit(resampling=xs.MatchedCV(cube), **options)
    pd.testing.assert_frame_equal(from_samples.scores, cube.dsm.fit(points, "soc", windows=5, **options).scores)
    with pytest.raises(TypeError, match="prepared already"):
        samples.dsm.fit(transform="log")
    with pytest.raises(TypeError, match="give the points and the target"):
        cube.dsm.fit(points)
