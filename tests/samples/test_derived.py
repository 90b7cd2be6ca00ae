"""Derived layers: their values, and that every way of mapping computes them alike."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from pyproj import Geod, Transformer
from scipy import ndimage
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import (
    CELL,
    NORTH,
    WEST,
    assert_same_map,
    every_cell,
    forbid_computing,
    make_cube,
    make_points,
    on_grid,
    quick_fit,
    with_holes,
)
from xsoilcnn.cube import derived as derived_module
from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.geo.grid import GridSlice

DERIVED = (xs.WindowMean("ndvi", 11), xs.Slope("elevation"))
CUBE = with_holes(make_cube(), 3)
POINTS = make_points(make_cube())
BANDS = ["ensemble_median", "di"]
LOCAL_CRS = 'LOCAL_CS["site",UNIT["metre",1],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'


@dataclass(frozen=True)
class Product(xs.DerivedLayer):
    kind = "test_product"
    name: str
    inputs: tuple[str, ...]
    halo: int = 0

    def compute(self, block, grid, span):
        return block.prod(axis=0)


def layers_with(cube, *derived):
    return Layers(cube).with_derived(derived, [Predictor(name) for name in cube])


def derive(cube, layer):
    layers = layers_with(cube, layer)
    return layers.stack([layer.name], layers.chunks(1))[0, 0].compute()


def brute_force_mean(values, window, wraps=False):
    halo = window // 2
    padded = np.pad(values.astype(float), [(halo, halo), (0, 0)], constant_values=np.nan)
    sideways = {"mode": "wrap"} if wraps else {"constant_values": np.nan}
    windows = sliding_window_view(np.pad(padded, [(0, 0), (halo, halo)], **sideways), (window, window))
    counts = np.isfinite(windows).sum(axis=(2, 3))
    return np.nansum(windows, axis=(2, 3)) / np.where(np.isnan(values), np.nan, counts)


@pytest.fixture(scope="module")
def model():
    return quick_fit(CUBE, POINTS, model=xs.ContextForest(3), windows=(3, 5), derived=DERIVED)


@pytest.fixture(scope="module")
def whole_map(model):
    return CUBE.dsm.predict(model, bands=BANDS).compute()


@settings(derandomize=True, max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([3, 7, 15, 61]), st.booleans())
def test_values_do_not_depend_on_chunks_directions_or_spans(seed, window, wraps):
    rng = np.random.default_rng(seed)
    # Magnitudes this far apart would show any change in the order of the sums.
    values = np.float32(rng.uniform(1, 2, (17, 24)) * 1e9 ** rng.integers(-1, 2, (17, 24)))
    values[rng.random(values.shape) < 0.2] = np.nan
    placement = {"west": -180, "north": 85, "cell": 15, "crs": "EPSG:4326"} if wraps else {}
    cube = on_grid({"a": values}, **placement)
    if wraps:
        cube = cube.assign_coords(y=np.linspace(80, -80, 17))
    derived = [xs.WindowMean("a", window), xs.Slope("a")]
    names = [layer.name for layer in derived]
    expected = np.array([derive(cube, layer) for layer in derived])
    np.testing.assert_allclose(expected[0], brute_force_mean(values, window, wraps), rtol=2e-7)

    down, across = rng.choice([1, -1], 2)
    turned = cube.isel(y=slice(None, None, down), x=slice(None, None, across))
    layers = layers_with(turned.chunk(y=int(rng.integers(3, 18)), x=int(rng.integers(4, 25))), *derived)
    tile = int(rng.integers(4, 18)), int(rng.integers(5, 25))
    np.testing.assert_array_equal(layers.stack(names, layers.coords.chunks(tile))[0], expected)

    span = GridSlice(*map(int, rng.integers((-2, -2, 3, 3), (17, 24, 20, 26))))
    padded = np.pad(expected, [(0, 0), (50, 50), (0, 0)], constant_values=np.nan)
    sideways = {"mode": "wrap"} if wraps else {"constant_values": np.nan}
    padded = np.pad(padded, [(0, 0), (0, 0), (50, 50)], **sideways)
    np.testing.assert_array_equal(read_block(layers, names, 0, span), padded[:, *span.moved(50, 50).slices])


def test_slope_is_horns_inside_the_grid():
    elevation = make_cube().elevation.values
    rises = [ndimage.sobel(elevation.astype(float), axis) / (8 * CELL) for axis in (0, 1)]
    slope = derive(on_grid({"dem": elevation}, crs=LOCAL_CRS), xs.Slope("dem"))
    np.testing.assert_allclose(slope[1:-1, 1:-1], np.degrees(np.arctan(np.hypot(*rises)))[1:-1, 1:-1], rtol=1e-6)


@pytest.mark.parametrize(
    ("crs", "cell"),
    [
        ("EPSG:4326", 0.001),
        ("EPSG:32633", 100),
        ("EPSG:3857", 200),
        ("ESRI:54008", 100),
        ("+proj=igh +datum=WGS84", 100),
        ("+proj=utm +zone=33 +datum=WGS84 +units=ft", 300),
    ],
)
def test_a_plane_has_its_true_slope_up_to_edges_and_coasts(crs, cell):
    west, north = Transformer.from_crs(4326, crs, always_xy=True).transform(17, 62)
    cube = on_grid({"dem": np.zeros((9, 10))}, west, north, cell, crs)
    lon, lat = Transformer.from_crs(crs, 4326, always_xy=True).transform(*np.meshgrid(cube.x, cube.y))
    bearing, _, metres = Geod(ellps="WGS84").inv(np.full_like(lon, 17), np.full_like(lat, 62), lon, lat)
    cube.dem[:] = 0.2 * metres * np.cos(np.radians(bearing - 35))
    cube.dem[5:, 6:] = np.nan
    cube.dem[2, 2] = np.nan
    expected = np.where(cube.dem.isnull(), np.nan, np.degrees(np.arctan(0.2)))
    np.testing.assert_allclose(derive(cube, xs.Slope("dem")), expected, rtol=2e-4)


def test_slope_of_an_island_and_at_a_pole():
    island = np.full((3, 3), np.nan)
    island[1, 1] = 40
    assert derive(on_grid({"dem": island}), xs.Slope("dem"))[1, 1] == 0
    polar = on_grid({"dem": np.random.default_rng(0).uniform(0, 9, (3, 360))}, 0, 90.5, 1, "EPSG:4326")
    assert derive(polar, xs.Slope("dem")).max() < 1


def test_inputs_are_unpacked_and_masked_first():
    stored = np.arange(100, 200, dtype="int16").reshape(10, 10)
    stored[4, 4] = -1
    stored[6, 6] = -700
    cube = on_grid({"a": stored})
    cube.a.attrs |= {"scale_factor": 0.5, "_FillValue": -1}
    options = {"windows": 1, "derived": xs.WindowMean("a", 5), "na_below": {"a": -100}}
    samples = cube.dsm.prepare(every_cell(cube), "soc", **options)
    expected = brute_force_mean(np.where(stored < 0, np.nan, stored / 2), 5)
    np.testing.assert_allclose(samples.patches[:, 1, 0, 0], expected[stored > 0], rtol=1e-6)


def test_a_mapped_cell_equals_its_samples_prediction(model, whole_map):
    samples = CUBE.chunk(9).dsm.prepare(every_cell(CUBE), "soc", windows=model.windows, derived=DERIVED)
    assert samples.dsm.recipe.derived == DERIVED
    assert samples.sizes["sample"] == whole_map.di.count()
    at_cells = model.predict(samples, bands=BANDS)
    for band in BANDS:
        mapped = whole_map[band].values[samples.grid_row, samples.grid_column]
        np.testing.assert_allclose(mapped, at_cells[band], rtol=2e-5, atol=2e-5)


def test_every_way_of_mapping_starts_from_the_raw_cube(model, whole_map, tmp_path, caplog):
    model.save(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model")
    with forbid_computing():
        lazy = CUBE.chunk(8).dsm.predict(loaded, bands=BANDS, tile_size=13)
    assert_same_map(lazy.compute(), whole_map)
    assert_same_map(CUBE.assign(ndvi_mean11=CUBE.ndvi).dsm.predict(loaded, bands=BANDS).compute(), whole_map)

    part = {"extent": (WEST + 9 * CELL, NORTH - 20 * CELL, WEST + 30 * CELL, NORTH - 2 * CELL), "tile_size": 8}
    expected = whole_map.isel(y=slice(2, 20), x=slice(9, 30))
    assert_same_map(CUBE.dsm.predict(loaded, bands=BANDS, **part).compute(), expected)
    assert_same_map(CUBE.dsm.predict(loaded, bands=BANDS, store=tmp_path / "map", **part), expected)
    assert_same_map(CUBE.dsm.aoa(loaded, bands="di", **part), expected[["di"]])
    assert_same_map(CUBE.dsm.aoa(loaded, bands="di", store=tmp_path / "aoa", **part), expected[["di"]])
    assert CUBE.dsm.estimate(loaded, tiles=1).valid_share > 0.5
    samples = CUBE.dsm.prepare(POINTS, "soc", windows=model.windows, derived=DERIVED)
    explained = CUBE.dsm.explain(loaded, samples=samples, stride=15, max_draws=4, **part).compute()
    assert "ndvi_mean11" in explained["variable"]
    assert explained.shap.notnull().any()
    assert "differ" not in caplog.text


def test_a_models_applicability_and_geodist_compute_the_derived_layers(model, whole_map):
    np.testing.assert_allclose(CUBE.dsm.aoa(model.applicability()).di, whole_map.di, rtol=1e-6)
    samples = CUBE.dsm.prepare(POINTS, "soc", windows=1, derived=DERIVED)
    with_layers = CUBE.assign({layer.name: (("y", "x"), derive(CUBE, layer)) for layer in DERIVED})
    plain_samples = with_layers.dsm.prepare(POINTS, "soc", windows=1)
    assert repr(xs.geodist(samples, CUBE, space="feature")) == repr(
        xs.geodist(plain_samples, with_layers, space="feature")
    )


def test_a_store_resumes_unless_a_cell_in_reach_changed(model, tmp_path):
    request = {"bands": "di", "extent": (WEST, NORTH - 30 * CELL, WEST + 20 * CELL, NORTH), "tile_size": 8}
    CUBE.dsm.predict(model, store=tmp_path, **request)
    CUBE.chunk(7).dsm.predict(model, store=tmp_path, **request)
    edited = CUBE.copy(deep=True)
    edited.ndvi[:, 24] += 0.1
    with pytest.raises(ValueError, match="begun with another cube"):
        edited.dsm.predict(model, store=tmp_path, **request)


def test_the_probe_tells_a_cut_cube_from_a_wrong_one(model, caplog):
    CUBE.isel(x=slice(10, 20)).dsm.predict(model, bands=BANDS).compute()
    assert "The derived layers 'ndvi_mean11'" in caplog.text
    with pytest.raises(ValueError, match="other values in 'ndvi'"):
        CUBE.assign(ndvi=CUBE.ndvi * 2).dsm.predict(model, bands=BANDS).compute()


def test_a_model_needs_only_the_inputs_of_the_layers_that_it_kept(tmp_path):
    samples = CUBE.dsm.prepare(POINTS, "soc", windows=1, derived=DERIVED).sel(predictor=["ndvi_mean11"])
    model = samples.dsm.fit(model=Ridge(), resampling=xs.RandomCV(k=2), n_seeds=1, seeds=1)
    cube = CUBE[["ndvi"]]
    assert_same_map(cube.dsm.predict(model, store=tmp_path), CUBE.dsm.predict(model).compute())
    assert cube.dsm.estimate(model, tiles=1).valid_share > 0.5
    with pytest.raises(ValueError, match="other values in 'ndvi_mean11'"):
        (cube * 2).dsm.predict(model).compute()
    with pytest.raises(ValueError, match="lacks 'ndvi', from which the predictor 'ndvi_mean11' is derived"):
        CUBE[["elevation"]].dsm.predict(model)
    with pytest.raises(ValueError, match="resolution"):
        make_cube(cell=30).dsm.aoa(model)


def test_each_time_step_has_its_own_values(tmp_path):
    times = pd.date_range("2020-01-01", periods=3)
    ndvi = xr.concat([make_cube(seed=seed).ndvi for seed in range(3)], pd.Index(times, name="time"))
    cube = make_cube().assign(ndvi=ndvi)
    points = POINTS.assign(date=times[np.arange(len(POINTS)) % 3])
    samples = cube.dsm.prepare(points, "soc", windows=1, derived=DERIVED)
    means = np.array([brute_force_mean(step, 11) for step in ndvi.values])
    cells = samples.time_step, samples.grid_row, samples.grid_column
    np.testing.assert_allclose(samples.patches.sel(predictor="ndvi_mean11")[:, 0, 0], means[cells], rtol=1e-6)

    samples = samples.sel(predictor=["ndvi_mean11", "elevation_slope"])
    model = samples.dsm.fit(model=Ridge(), resampling=xs.RandomCV(k=2), n_seeds=1, seeds=1)
    expected = model.predict(samples, bands="di").di
    for store in (None, tmp_path):
        np.testing.assert_allclose(cube.dsm.predict(model, bands="di", store=store).di.values[cells], expected, 1e-5)


def test_the_definition_is_part_of_the_digests():
    def rules(*derived):
        return CUBE.dsm.prepare(POINTS, "soc", windows=1, derived=derived).dsm.recipe.rules

    assert rules(xs.WindowMean("ndvi", 3, "mean")) != rules(xs.WindowMean("ndvi", 5, "mean"))
    assert [rule[0] for rule in rules()] == list(CUBE)


def test_a_kind_of_ones_own_loads_only_where_it_is_defined(monkeypatch, tmp_path):
    model = quick_fit(CUBE, POINTS, model=Ridge(), derived=Product("both", ("ndvi", "elevation")))
    model.save(tmp_path)
    assert_same_map(CUBE.dsm.predict(xs.load_model(tmp_path)).compute(), CUBE.dsm.predict(model).compute())
    monkeypatch.delitem(derived_module._KINDS, "test_product")
    with pytest.raises(ValueError, match="kind 'test_product', and this process knows only 'window_mean', 'slope'"):
        xs.load_model(tmp_path)


def test_a_kind_cannot_be_taken_or_inherited():
    with pytest.raises(ValueError, match="already belongs to Slope"):
        type("Steepness", (xs.DerivedLayer,), {"kind": "slope"})
    with pytest.raises(TypeError, match="a kind of its own"):
        CUBE.dsm.prepare(POINTS, "soc", windows=1, derived=type("Steepness", (xs.Slope,), {})("elevation"))


@pytest.mark.parametrize(
    ("window", "message"), [(4, "is even"), (503, "limit of 501"), (1, "at least 3"), (3.5, "whole number")]
)
def test_bad_windows(window, message):
    with pytest.raises(ValueError, match=message):
        xs.WindowMean("ndvi", window)


@pytest.mark.parametrize(
    ("derived", "error", "message"),
    [
        (xs.Slope("elevaton"), ValueError, "Did you mean 'elevation'"),
        (xs.WindowMean("geology", 3), ValueError, "which is categorical"),
        (xs.Slope("elevation", name="ndvi"), ValueError, "already has 'ndvi'"),
        ([xs.Slope("elevation")] * 2, ValueError, "Duplicate derived layer"),
        ([xs.Slope("elevation"), xs.WindowMean("elevation_slope", 3)], ValueError, "derived itself"),
        (xs.WindowMean("rain", 3), ValueError, "does not vary in space"),
        ("slope", TypeError, "must list layers"),
        (xs.Slope(CUBE.ndvi), TypeError, "named by strings"),
        (Product("both", "ndvi"), TypeError, "tuple of one or more names"),
        (Product("both", ("ndvi",), halo=999), ValueError, "the limit is 250"),
        (Product("both", ("ndvi",), halo=1), ValueError, "must return the block's cells without the halo"),
        (Product("both", ("ndvi",), halo=np.int8(0)), TypeError, "cannot be stored"),
    ],
)
def test_bad_layers(derived, error, message):
    with pytest.raises(error, match=message):
        CUBE.assign(rain=("time", [3.0])).dsm.prepare(POINTS, "soc", windows=1, derived=derived)
