"""Several properties and depths in one model, and texture as a composition."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import TINY, UTM, assert_same_map, make_cube, make_points, on_grid, quick_fit
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.targets.compositions import to_centred, to_log_ratios
from xsoilcnn.targets.kinds import TargetSet
from xsoilcnn.uncertainty.smearing import PartSmearing

TEXTURE = ["sand", "silt", "clay"]
LAYERS = [(0, 5), (5, 15), (15, 30)]
SOIL = ["soc", *TEXTURE, "ph"]
DEPTHS = ["0-5cm", "5-15cm", "15-30cm"]
OPTIONS = {"transform": {"soc": "log"}, "units": {"soc": "g/kg", "ph": "1"}, "profile": "id"}
CUBE = make_cube()
SMALL_STACK = xs.Stack(inner_folds=2).changed({"cnn__max_epochs": 1, "forest__n_estimators": 3})


def from_centred(coordinates):
    return 100 * softmax(coordinates, axis=-1)


def make_layers(n=150, seed=0):
    """Carbon falls to a third in each layer, clay follows NDVI, and a third of the profiles are shallow."""
    rng = np.random.default_rng(seed)
    sites = make_points(CUBE, n, seed)
    ndvi = CUBE.ndvi.sel(x=xr.DataArray(sites.geometry.x), y=xr.DataArray(sites.geometry.y)).values
    tables = []
    for level, (top, bottom) in enumerate(LAYERS):
        texture = from_centred(np.outer(ndvi - 0.5, [-8, 0, 8]) + rng.normal([0.5, 0, level / 3], 0.4, (n, 3)))
        table = sites.assign(id=np.arange(n), top=top, bottom=bottom, soc=sites.soc / 3**level)
        tables.append(table.assign(ph=5 + level + rng.normal(0, 0.2, n), **dict(zip(TEXTURE, texture.T, strict=True))))
    return pd.concat([*tables[:2], tables[2][n // 3 :]], ignore_index=True)


@pytest.fixture(scope="module")
def fitted():
    model = quick_fit(CUBE, make_layers(), SOIL, model=Ridge(), **OPTIONS)
    return model, CUBE.dsm.predict(model).compute()


def test_a_profiles_layers_make_one_sample_and_no_value_is_lost():
    layers = make_layers(30).sample(frac=1, random_state=0).assign(note=lambda t: np.arange(len(t)), farm="a")
    samples = CUBE.dsm.prepare(layers, ["soc", "ph"], windows=1, profile="id")
    assert samples.dsm.recipe.targets == tuple(f"{name}_{depth}" for name in ["soc", "ph"] for depth in DEPTHS)
    expected = layers.pivot(index="id", columns="top", values="soc").loc[samples.id]
    np.testing.assert_array_equal(np.column_stack([samples[f"soc_{depth}"] for depth in DEPTHS]), expected)
    assert ("farm" in samples.coords, "note" in samples.coords) == (True, False)
    # Without ids, a second profile at the same place is kept as well.
    twice = CUBE.dsm.prepare(pd.concat([layers, layers.assign(soc=layers.soc + 1)]), "soc", windows=1)
    assert float(twice["soc_0-5cm"].sum()) == pytest.approx(2 * expected[0].sum() + 30)


def test_horizons_go_straight_from_the_spline_to_samples():
    sites = make_points(CUBE, 30).assign(id=np.arange(30))
    horizons = pd.concat([sites.assign(a=0, b=12), sites.assign(a=12, b=35, soc=sites.soc / 2)])
    layers = xs.harmonize_depths(horizons, profile="id", top="a", bottom="b", values="soc")
    samples = CUBE.dsm.prepare(layers, "soc", windows=1)
    assert (samples.sizes["sample"], samples.dsm.recipe.depths) == (30, tuple(LAYERS))


def test_rows_stay_as_they_are_unless_they_are_layers(caplog):
    layers = make_layers(30)
    uneven = layers.assign(bottom=layers.bottom + layers.id % 2)
    assert CUBE.dsm.prepare(layers, "soc", windows=1, depth=None).sizes["sample"] == len(layers)
    assert CUBE.dsm.prepare(layers[layers.top == 0], "soc", windows=1).dsm.recipe.targets == ("soc",)
    assert xs.from_table(layers, "soc", ["top", "ph"]).sizes["sample"] == len(layers)
    assert not caplog.text
    with pytest.warns(xs.XsoilcnnWarning, match="Most share a depth, so they are pooled"):
        assert CUBE.dsm.prepare(uneven[uneven.top == 0], "soc", windows=1).sizes["sample"] == 30
    for depth in ("auto", ("top", "bottom")):
        with pytest.raises(ValueError, match="through xs.harmonize_depths first. depth=None pools"):
            CUBE.dsm.prepare(uneven, "soc", windows=1, depth=depth)


def test_depth_columns_are_known_in_any_case():
    layers = make_layers(30).rename(columns={"top": "Top", "bottom": "BOTTOM"})
    assert CUBE.dsm.prepare(layers, "soc", windows=1).dsm.recipe.depths == tuple(LAYERS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": lambda t: t.top.mask(t.index == 3)}, "1 of 80 rows do not fit them, such as row 3"),
        ({"bottom": lambda t: t.bottom.mask(t.index == 3, 50)}, "row 3 with 0-50cm"),
        ({"top": lambda t: t.top / 100, "bottom": lambda t: t.bottom / 100}, "looks like metres"),
        ({"top": "Ap"}, "not numeric.*depth=None"),
    ],
)
def test_a_slip_in_the_depths_neither_pools_nor_mislabels_them(changes, message):
    with pytest.raises(ValueError, match=message):
        CUBE.dsm.prepare(make_layers(30).assign(**changes), "soc", windows=1)


def test_a_negative_code_is_no_part_but_an_overshoot_is(caplog):
    parts = [[50, 30, 20]] * 3 + [[70, 32, -2], [-1, 30, 20], [-9999, 30, 20], [20, 20, 20]]
    table = pd.DataFrame(parts, columns=TEXTURE).assign(x=range(7), y=0, dem=1)
    samples = xs.from_table(table, TEXTURE, "dem", crs=UTM, target_min=-9999)
    np.testing.assert_allclose(samples.clay, [20, 20, 20, 0.1, 100 / 3], atol=1e-3)
    assert samples.dsm.dropped.reason.tolist() == ["incomplete composition"] * 2
    assert "1 compositions were rescaled" in caplog.text


def test_a_thin_layer_does_not_cost_the_map_its_mean():
    layers = make_layers(60).query("top == 0 or (top == 5 and id < 22)")
    model = quick_fit(CUBE, layers, SOIL, model=Ridge(), **OPTIONS)
    maps = CUBE.dsm.predict(model).compute()
    assert (maps.smeared_mean > 0).all()
    table = maps.dsm.totals(shapely.box(*CUBE.rio.bounds()), model)
    assert ((table.lower < table.total) & (table.total < table.upper)).all()


def test_layers_whose_predictors_differ_stay_apart_but_share_a_fold():
    layers = make_layers(30)
    samples = xs.from_table(layers, "soc", "ph", profile="id")
    assert samples.sizes["sample"] == len(layers)
    for train, held in xs.RandomCV(k=3, test_frac=0).plan(samples).split():
        assert not set(samples.id.values[train]) & set(samples.id.values[held])


@pytest.mark.field_case(27)
def test_texture_is_closed_and_its_zeros_are_replaced():
    parts = [[100, 0, 0], [33, 33, 33], [400, 400, 200], [50, np.nan, 20], [0, 0, 0]]
    table = pd.DataFrame(parts, columns=["Sand", "Silt", "Clay"]).assign(x=range(5), y=0, dem=1)
    samples = xs.from_table(table, ["Sand", "Silt", "Clay"], "dem", crs=UTM, target_min=0)
    closed = np.column_stack([samples[name] for name in ["Sand", "Silt", "Clay"]])
    np.testing.assert_allclose(closed, [[99.8, 0.1, 0.1], [100 / 3] * 3, [40, 40, 20]], atol=1e-3)
    assert samples.dsm.dropped.reason.tolist() == ["incomplete composition"] * 2
    assert xs.from_table(table, ["Sand", "Silt", "Clay"], "dem", crs=UTM, composition=None).Sand[2] == 400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"composition": ["sand"]}, "two or more parts"),
        ({"composition": ["sand", "loam"]}, "Unknown target in composition: 'loam'"),
        ({"composition": TEXTURE, "transform": {"clay": "log"}}, "Take it out of transform"),
        ({"transform": {"SOC": "log"}}, "Did you mean 'soc'"),
        ({"transform": "logit"}, "transform must be one of"),
        ({"depth": "top"}, "top and bottom"),
    ],
)
def test_bad_declarations(options, message):
    with pytest.raises(ValueError, match=message):
        CUBE.dsm.prepare(make_layers(30), SOIL, windows=1, **options)


@given(st.integers(1, 3), st.integers(1, 5), st.integers(0, 2**16))
def test_scales_lead_back_and_members_parts_sum_to_100(depths, members, seed):
    scales = tuple(np.repeat(np.array(["logit", "log", "logit", None, "logit"], object), depths))
    transform = TargetSet(tuple(map(str, range(len(scales)))), scales, depths)
    modelled = np.random.default_rng(seed).normal(size=(members, 7, len(scales))).astype("float32")
    native = np.where(np.equal(scales, "log"), np.exp(modelled), modelled).astype(float)
    for parts in transform.compositions:
        native[..., parts] = from_centred(modelled[..., parts])
    statistics = transform.decode(modelled, [(-np.inf, np.inf)] * len(scales))
    np.testing.assert_allclose(
        np.transpose([by_name["mean"] for by_name in statistics]), native.mean(axis=0), 1e-5, 1e-6
    )
    for depth in range(depths):
        parts = [depth, 2 * depths + depth, 4 * depths + depth]
        assert parts == transform.compositions[depth]
        np.testing.assert_allclose(sum(statistics[t]["median"] for t in parts), 100)
        lengths = [
            np.linalg.norm(ratios, axis=-1)
            for ratios in (transform.encode(native)[..., parts], to_log_ratios(native[..., parts]))
        ]
        np.testing.assert_allclose(*lengths)


def test_a_compositions_mean_is_the_mean_over_all_its_residuals():
    rng = np.random.default_rng(0)
    errors = rng.normal(0, [0.5, 0.3, 0.9], (2000, 3))
    medians = rng.dirichlet([3, 3, 2], 700) * 100
    smearing = PartSmearing.fit(from_centred(errors), np.ones_like(errors))
    means = np.column_stack([smearing.mean(part, *medians.T) for part in range(3)])
    expected = from_centred(to_centred(medians[-50:, None]) + errors).mean(axis=1)
    assert np.abs(means[-50:] - expected).max() < 0.2 < 3 < np.abs(medians[-50:] - expected).max()
    np.testing.assert_allclose(means.sum(axis=1), 100)


def test_each_target_has_its_own_scale_and_equals_a_model_of_its_own(fitted):
    model, maps = fitted
    assert (maps.pi90_lower.dims, maps.di.dims) == (("target", "depth", "y", "x"), ("y", "x"))
    assert (maps.target.values.tolist(), maps.depth.values.tolist()) == (SOIL, DEPTHS)
    assert maps.target_units.values.tolist() == ["g/kg", "%", "%", "%", "1"]
    assert model.scores.n["soc_15-30cm", "cv", "log"] == 100
    assert model.scores.loc["ph_0-5cm"].index.unique("scale").tolist() == ["native"]
    layers = make_layers()
    # The targets of one model share the DI's weights, so bands that read the DI are only near those of a single one.
    without_di = ["ensemble_median", "ensemble_sd", "pi90_cv_constant_upper"]
    together = CUBE.dsm.predict(model, bands=without_di).compute()
    for name, transform in [("soc", "log"), ("ph", None)]:
        single = quick_fit(CUBE, layers[layers.top == 5], name, model=Ridge(), transform=transform)
        alone = CUBE.dsm.predict(single, bands=[*without_di, "pi90_upper"]).compute()
        assert_same_map(alone[without_di], together.sel(target=name, depth="5-15cm"))
        np.testing.assert_allclose(alone.pi90_upper, maps.pi90_upper.sel(target=name, depth="5-15cm"), rtol=0.1)
    by_factor = CUBE.dsm.predict(model, bands="smeared_mean_global").smeared_mean_global
    np.testing.assert_array_equal(by_factor.sel(target="ph"), maps.ensemble_median.sel(target="ph"))
    assert model.check_smearing().index.unique("target").tolist() == [f"soc_{depth}" for depth in DEPTHS]


def test_the_parts_intervals_cover_new_profiles(fitted):
    samples = CUBE.dsm.prepare(make_layers(600, seed=5), SOIL, windows=9, **OPTIONS)
    predicted = fitted[0].predict(samples).sel(target=TEXTURE)
    observed = np.array([[samples[f"{name}_{depth}"] for depth in DEPTHS] for name in TEXTURE])
    rows = (np.ravel(values) for values in (observed, predicted.pi90_lower, predicted.pi90_upper))
    assert 0.86 < xs.coverage(*rows).coverage.item() < 0.95


@pytest.mark.field_case(27)
@pytest.mark.parametrize(
    "learner",
    [TINY, xs.MLP(max_epochs=3), xs.RandomForest(n_estimators=5), SMALL_STACK],
    ids=["cnn", "mlp", "rf", "auto"],
)
def test_every_family_maps_depths_and_parts_that_sum_to_100(learner):
    model = quick_fit(CUBE, make_layers(), SOIL, model=learner, seeds=3, **OPTIONS)
    bands = [
        "ensemble_median",
        "ensemble_mean",
        "smeared_mean",
        "pi90_cv_constant_lower",
        "pi90_cv_plus_constant_upper",
    ]
    maps = CUBE.dsm.predict(model, bands=bands, tile_size=20).compute()
    texture = maps.sel(target=TEXTURE)
    np.testing.assert_allclose(texture[bands[:3]].sum("target").to_dataarray(), 100, rtol=1e-6)
    assert ((texture[bands[3]] > 0) & (texture[bands[3]] < texture[bands[4]]) & (texture[bands[4]] < 100)).all()
    np.testing.assert_allclose(maps.ensemble_median.sel(target="ph").mean(["y", "x"]), [5, 6, 7], atol=0.15)
    samples = CUBE.dsm.prepare(make_layers(20), "soc", windows=model.windows)
    at_cells = maps.isel(y=samples.grid_row.variable, x=samples.grid_column.variable)
    assert_same_map(model.predict(samples, bands=bands), at_cells, rtol=1e-4)


def test_a_saved_model_a_store_and_cogs_hold_the_same_map(fitted, tmp_path):
    model, maps = fitted
    model.save(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model")
    bands = ["smeared_mean", "aoa"]
    stored = CUBE.dsm.predict(loaded, bands=bands, store=tmp_path / "map.zarr", tile_size=20)
    xr.testing.assert_allclose(stored.compute(), maps[bands])
    names = {Path(path).stem for path in stored.dsm.to_cog(tmp_path)}
    assert names == {"aoa", *(f"{name}_{depth}_smeared_mean" for name in SOIL for depth in DEPTHS)}
    for name, units in [("soc", "g/kg"), ("clay", "%")]:
        with rasterio.open(tmp_path / f"{name}_5-15cm_smeared_mean.tif") as raster:
            np.testing.assert_allclose(raster.read(1), maps.smeared_mean.sel(target=name, depth="5-15cm"), rtol=1e-6)
            assert (raster.units, raster.count) == ((units,), 1)


def test_exporting_a_lazy_map_runs_the_model_once_for_all_files(fitted, tmp_path, monkeypatch):
    compute = BandSet.compute
    tiles = []
    monkeypatch.setattr(BandSet, "compute", lambda *args, **kwargs: tiles.append(1) or compute(*args, **kwargs))
    maps = CUBE.dsm.predict(fitted[0], bands=["ensemble_median", "di"], probe=False)
    assert (len(maps.sel(target=["soc", "ph"]).dsm.to_cog(tmp_path)), len(tiles)) == (7, 1)


def test_targets_that_share_a_file_keep_their_units(fitted, tmp_path):
    (path,) = fitted[1][["smeared_mean"]].isel(depth=0, drop=True).dsm.to_cog(tmp_path)
    with rasterio.open(path) as raster:
        assert raster.units == ("g/kg", "%", "%", "%", "1")


def test_more_files_than_a_process_may_hold_open(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("xsoilcnn.mapping.export.VALUES_AT_ONCE", 1)
    monkeypatch.setattr("xsoilcnn.mapping.export.MAX_OPEN", 2)
    values = np.arange(1200.0).reshape(2, 600)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    values[:, :512] = np.nan
    maps = on_grid({f"band{i}": values[:, :: (-1) ** i] + i for i in range(30)})
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 20, limits[1]))
    try:
        paths = maps.dsm.to_cog(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for path, band in zip(paths, maps.values(), strict=True):
        with rasterio.open(path) as raster:
            np.testing.assert_array_equal(raster.read(1), band)
            assert raster.descriptions == (band.name,)


def test_one_property_has_depths_but_no_target_dimension_and_keeps_time(tmp_path):
    model = quick_fit(CUBE, make_layers(60).rename(columns={"soc": "../c"}), "../c", model=Ridge())
    years = CUBE.assign(ndvi=xr.concat([CUBE.ndvi, CUBE.ndvi + 0.1], pd.Index([2020, 2030], name="year")))
    options = {"bands": ["ensemble_median", "di"], "probe": False}
    stored = years.dsm.predict(model, store=tmp_path / "map.zarr", **options)
    assert stored.ensemble_median.dims == ("depth", "year", "y", "x")
    xr.testing.assert_allclose(stored, years.dsm.predict(model, **options))
    paths = list(map(Path, stored.dsm.to_cog(tmp_path / "cogs")))
    assert [path.name for path in paths] == [*(f"%2E.%2Fc_{depth}_ensemble_median.tif" for depth in DEPTHS), "di.tif"]


def test_smearing_a_map_follows_its_labels(fitted):
    model, maps = fitted
    maps = CUBE.dsm.predict(model, bands=["ensemble_median", "smeared_mean_global"]).compute()
    part = maps.isel(target=[3, 0, 1, 2], depth=[2, 0]).transpose("y", "depth", "x", "target").chunk(x=20)
    xr.testing.assert_allclose(part.dsm.smear(model), part.smeared_mean_global)
    with pytest.raises(ValueError, match="depends on all parts"):
        maps.sel(target="clay").dsm.smear(model)
    with pytest.raises(ValueError, match="depths are not the model's"):
        maps.mean("depth").dsm.smear(model)


def test_reports_and_zones_take_depths(fitted):
    model, maps = fitted
    assert "90% interval of clay_15-30cm" in repr(model)
    zones = xs.soil_zones(maps.sel(target=TEXTURE, depth=["0-5cm"]), n_components=[2], families=["EII"])
    assert int(maps.dsm.zones(zones).zone.count()) == maps.aoa.size


def test_a_depth_is_explained_as_its_own_model_would_be(fitted):
    layers = make_layers()
    alone = quick_fit(CUBE, layers[layers.top == 0], model=Ridge(), transform="log")
    importance = fitted[0].importance(target="soc_0-5cm").table.importance
    pd.testing.assert_series_equal(importance, alone.importance().table.importance, rtol=1e-4)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (lambda rows: {"von": rows.top, "bis": rows.bottom + rows.id % 2 * (rows.top > 10)}, r"depth=\('von', 'bis'\)"),
        (
            lambda rows: {"top_cm": rows.top + (rows.top > 0), "bottom_cm": rows.bottom},
            r"depth=\('top_cm', 'bottom_cm'\)",
        ),
        (
            lambda rows: {"couche": rows.top.astype(str) + "-" + rows.bottom.astype(str), "soc": rows.id + 1},
            "in 'couche'",
        ),
        (lambda rows: {"Tiefe": rows.bottom + rows.id}, "differ in 'Tiefe'"),
        (lambda rows: {"warstwa": rows.top.astype(str) + "cm"}, "differ in 'warstwa'"),
    ],
)
def test_layers_under_any_name_are_not_pooled_unasked(columns, message):
    layers = make_layers(40)
    layers = layers.assign(**{"soc": layers.soc / (1 + layers.top)} | columns(layers)).drop(columns=["top", "bottom"])
    with pytest.raises(ValueError, match=f"{message}.*depth=None pools"):
        CUBE.dsm.prepare(layers, "soc", windows=1)
    assert CUBE.dsm.prepare(layers, "soc", windows=1, depth=None).sizes["sample"] == len(layers)


def test_replicates_are_no_layers():
    rows = make_layers(40).query("top == 0")
    rows = pd.concat(
        [rows.assign(core=n, horizontal_accuracy=3 + n, water_table_depth=50 + n) for n in range(3)], ignore_index=True
    )
    rows["soc"] += np.random.default_rng(0).normal(size=len(rows))
    assert CUBE.dsm.prepare(rows, "soc", windows=1).sizes["sample"] == 120


@pytest.mark.parametrize(("units", "factor"), [("m", 0.01), ("mm", 10)])
def test_layers_in_other_units_are_labelled_in_centimetres(units, factor):
    layers = make_layers(30)
    layers[["top", "bottom"]] = layers[["top", "bottom"]] * factor
    with pytest.raises(ValueError, match=f"depth_units='{units}'"):
        CUBE.dsm.prepare(layers, "soc", windows=1)
    assert CUBE.dsm.prepare(layers, "soc", windows=1, depth_units=units).dsm.recipe.depths == tuple(LAYERS)
