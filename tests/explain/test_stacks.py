"""Importance and SHAP maps of stacks, of networks with a direct path, and of the parts of a composition."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import xsoilcnn as xs
from tests.helpers import fitted_model, make_cube, make_points, quick_fit, with_holes
from tests.known_models import encoded, formula_model
from xsoilcnn.explain.data import inspector_class
from xsoilcnn.learners.inspector import Inspector

CUBE = make_cube()
TEXTURE = ["sand", "silt", "clay"]
STACK = xs.Stack(inner_folds=2).changed({"cnn__max_epochs": 2, "forest__n_estimators": 10})
DIRECT = xs.CNN(conv_channels=(4,), embedding_dim=8, context=True, max_epochs=2)


def values_at(layer, points):
    return layer.sel(x=xr.DataArray(points.geometry.x), y=xr.DataArray(points.geometry.y)).values


@pytest.mark.parametrize(
    ("config", "values"),
    [
        (STACK, 7**2 + 4),
        (STACK.changed({"max_channels": 3}), 7**2 + 4),
        (STACK.changed({"cnn__context": (9,)}), 9**2 + 4),
        (DIRECT, 7**2 + 4),
        (xs.ContextForest(5), 1 + 4),
    ],
)
def test_a_wide_window_is_mixed_as_its_mean_and_predicts_the_same(config, values):
    model = quick_fit(with_holes(CUBE, 3), make_points(CUBE, 60), model=config, windows=(3, 9, 31))
    final = fitted_model(model).final
    arguments = final.learner, final.members, final.engine, final.encoding, 1, 0
    fast = inspector_class(final)(*arguments)
    plain = Inspector(*arguments)
    cells, places = encoded(model, model._samples["sample"].values[:9])
    other = np.where(cells == 0, 0, cells[::-1] + 1)
    channels = np.array([1, 3])
    assert fast.condensed(cells).shape == (9, values, 5)
    (result,) = fast.predict_changed(cells, places, [(channels, other[..., channels])])
    expected = plain.predict(np.where(np.isin(range(5), channels), other, cells), places)
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    assert not np.allclose(result, plain.predict(cells, places), rtol=1e-5)


def test_gradients_add_up_where_tied_quantiles_make_a_ramp_a_step():
    cube = CUBE.assign(ndvi=(8 * CUBE.ndvi).round(), elevation=CUBE.elevation.clip(420))
    model = quick_fit(cube, make_points(CUBE), model=DIRECT, windows=3, transform="log")
    for estimator in ["integrated_gradients", "expected_gradients"]:
        result = model.importance(xs.SHAP(estimator, max_rows=20))
        distance = result.predictions.prediction - result.predictions.reference
        assert (result.values.sum(axis=1) - distance).abs().mean() < 0.01 * distance.abs().mean()
    assert np.linalg.norm(result.errors) < 0.25 * np.linalg.norm(result.values)


@pytest.mark.parametrize("needs_neighbours", [False, True])
def test_only_a_neighbourhood_that_matters_costs_skill_beyond_the_centre(needs_neighbours):
    points = make_points(CUBE, 400)
    around = CUBE.ndvi.rolling(x=5, y=5, center=True, min_periods=1).mean()
    points["soc"] = values_at(CUBE.ndvi - needs_neighbours * around, points)
    model = quick_fit(CUBE, points, model=xs.ContextForest(30, 0.5), windows=(3, 5, 31), resampling=xs.RandomCV(k=2))
    result = model.importance("context", draws=2, rows="folds")
    assert result.table.index.tolist() == ["centre", "ring_1", "ring_2", "rings_3_to_15", "context"]
    context = result.table.loc["context"]
    assert context.lower > 0.02 and np.isnan(result.table.beyond_centre["centre"])
    assert context.beyond_centre / context.importance == pytest.approx(float(needs_neighbours), abs=0.25)


@pytest.mark.parametrize("config", [STACK, DIRECT])
def test_a_part_of_a_composition_is_explained_on_its_logit(config):
    points = make_points(CUBE)
    rng = np.random.default_rng(0)
    ratios = np.outer(values_at(CUBE.ndvi, points) - 0.5, [-8, 0, 8]) + rng.normal(0, 0.2, (len(points), 3))
    points[TEXTURE] = np.exp(ratios)
    model = quick_fit(CUBE, points, TEXTURE, model=config, windows=3, seeds=3, resampling=xs.RandomCV(k=2))
    mapped = CUBE.dsm.predict(model, bands=["ensemble_median"]).ensemble_median.sel(target="clay")
    maps = CUBE.dsm.explain(model, target="clay", stride=8, max_draws=24).compute()
    np.testing.assert_allclose(maps.prediction, mapped.sel(x=maps.x, y=maps.y), rtol=1e-4)
    np.testing.assert_allclose(100 / (1 + np.exp(-maps.modelled)), maps.prediction, rtol=0.2)
    assert maps.shap.long_name == "SHAP value, in logit(clay)"
    if config is DIRECT:
        result = model.importance(xs.SHAP("integrated_gradients", max_rows=8), target="clay")
        np.testing.assert_allclose(result.values.sum(axis=1), -result.predictions.diff(axis=1).reference, atol=1e-3)
        return
    for method, options in {"permutation": {}, "sage": {"max_draws": 2}, "refit": {"seeds": 1}}.items():
        assert model.importance(method, target="clay", **options).table.index[0] == "ndvi"
    trends = [model.importance("ale", target=part, rows="training", bins=4).table.trend["ndvi"] for part in TEXTURE]
    assert trends[::2] == ["falling", "rising"]


def test_the_picture_shows_what_a_model_takes_from_the_place():
    for model, has_panel in [
        (formula_model()[1], True),
        (quick_fit(CUBE, make_points(CUBE), model=xs.RandomForest(3), windows=1), False),
    ]:
        figure = xs.plot_explanation(CUBE.dsm.explain(model, stride=6, max_draws=2))
        assert any("place" in ax.get_title() for ax in figure.axes) == has_panel
        plt.close(figure)
