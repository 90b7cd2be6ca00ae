"""Lazy maps: every pixel equals its patch prediction, however the cube is chunked or computed."""

from unittest.mock import patch

import dask
import numpy as np
import pytest
import rasterio
import torch
import xarray as xr
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import minimum_filter

import xsoilcnn as xs
from tests.helpers import (
    UTM,
    assert_map_equals_patches,
    assert_same_map,
    forbid_computing,
    make_cube,
    make_points,
    quick_fit,
    with_holes,
    with_random_weights,
)
from xsoilcnn._core import tensors
from xsoilcnn._core.compute import Hardware
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.learners._torch import dense, folding, network
from xsoilcnn.learners._torch.engine import NetworkEngine


@st.composite
def architectures(draw):
    windows = draw(st.lists(st.sampled_from([1, 3, 5, 7, 9, 11]), min_size=1, max_size=2, unique=True))
    widths = draw(st.lists(st.sampled_from([3, 5, 8]), min_size=1, max_size=3))
    paddings = ["valid_large", "same"] + ["valid"] * (min(windows) > 2 * len(widths))
    return xs.CNN(
        windows,
        widths,
        use_residual=draw(st.booleans()),
        use_se_block=draw(st.booleans()),
        conv_padding=draw(st.sampled_from(paddings)),
        gate_type=draw(st.sampled_from(["vector_featurewise", "scalar_per_sample", "no_gate_concat"])),
        embed_pool=draw(st.sampled_from(["gap", "flatten"])),
        embedding_dim=6,
        max_epochs=1,
        context=draw(st.sampled_from([False, False, (1,), (3,), (5, 13)])),
        context_bins=3,
        zero_sum_kernels=draw(st.booleans()),
        bounded=draw(st.booleans()),
    )


def random_model(cube, config, seed=0):
    model = quick_fit(cube, make_points(cube, 40), model=config, seeds=2, clamp=(None, None))
    return with_random_weights(model, seed)


@given(architectures(), st.integers(0, 999), st.integers(4, 30), st.booleans())
def test_every_pixel_equals_its_patch_prediction(config, seed, tile_size, by_winograd):
    cube = make_cube(19, 23)
    strips = patch.multiple(folding, MIN_WEIGHTS=0 if by_winograd else 10**9, ROWS_PER_STRIP=4)
    with strips, patch.object(network, "BOUND", 1.0):
        maps = assert_map_equals_patches(with_holes(cube, seed), random_model(cube, config, seed), tile_size=tile_size)
    assert max(maps.ensemble_min.std(), maps.ensemble_max.std()) > 2e-4, "a flat map would prove nothing"


@pytest.mark.parametrize("pool", ["gap", "flatten"])
@pytest.mark.parametrize("excite", [False, True])
@pytest.mark.parametrize("padding", ["valid", "valid_large", "same"])
def test_each_dense_path_across_pieces_and_batches(monkeypatch, cube, pool, excite, padding):
    monkeypatch.setattr(dense, "ON_CPU", dense.Sizes((11, 14), (5, 8), 2000))
    monkeypatch.setattr(tensors, "MIN_FOR_ONEDNN", 200)
    config = xs.CNN((5, 9), (5, 7), True, excite, padding, embedding_dim=6, embed_pool=pool, max_epochs=1)
    assert_map_equals_patches(with_holes(cube, 0), random_model(cube, config))


def chunk_sizes(size):
    return st.sets(st.integers(1, size - 1), max_size=5).map(lambda at: tuple(np.diff([0, *sorted(at), size]).tolist()))


@given(
    rows=chunk_sizes(30), columns=chunk_sizes(37), tile=st.none() | st.tuples(st.integers(2, 40), st.integers(2, 40))
)
def test_any_chunking_gives_the_same_map(model, rows, columns, tile):
    cube = with_holes(make_cube(), 0)
    whole = cube.dsm.predict(model).compute()
    assert_same_map(cube.chunk(y=rows, x=columns).dsm.predict(model, tile_size=tile).compute(), whole)


@pytest.mark.parametrize("shape", [(2, 2), (2, 37), (4, 3)])
def test_a_cube_smaller_than_the_window(cube, model, shape):
    assert_map_equals_patches(cube.isel(y=slice(shape[0]), x=slice(shape[1])), model, tile_size=1)


@pytest.mark.parametrize("padding", ["valid_large", "same"])
def test_wide_networks_map_exactly_and_in_bfloat16_nearly(tmp_path, cube, padding):
    model = random_model(
        cube, xs.CNN((3, 9), (64, 64), conv_padding=padding, use_se_block=True, context=(11,), max_epochs=1)
    )
    cube = with_holes(cube, 0)
    exact = assert_map_equals_patches(cube, model)
    rough = cube.dsm.predict(model, bands=list(exact), precision="bfloat16", probe=False, store=tmp_path / "map")
    error = abs(rough.ensemble_max - exact.ensemble_max)
    assert error.mean() < 0.1 * exact.ensemble_max.std()
    assert bool(error.max() > 1e-4) == (tensors.compute_dtype(Hardware("cpu", "bfloat16")) == torch.bfloat16)
    np.testing.assert_array_equal(rough.di, exact.di)
    with pytest.raises(ValueError, match="precision"):
        cube.dsm.predict(model, bands=list(exact), probe=False, store=tmp_path / "map")


@pytest.mark.parametrize("padding", ["valid_large", "same"])
def test_an_extreme_cell_disturbs_only_its_window(monkeypatch, cube, padding):
    monkeypatch.setattr(folding, "MIN_WEIGHTS", 0)
    model = random_model(cube, xs.CNN((3, 7), (6, 6), conv_padding=padding, max_epochs=1))
    before = cube.dsm.predict(model, bands="ensemble_median", probe=False).compute()
    cube.elevation[10, 5] = cube.elevation[21, 20] = 1e20
    after = cube.dsm.predict(model, bands="ensemble_median", probe=False).compute()
    apart = minimum_filter(cube.elevation < 1e20, 7)
    assert_same_map(after.where(apart), before.where(apart))


def test_edges_are_filled_or_strict(cube, points, model):
    cube = with_holes(cube, 3)
    complete = cube.to_dataarray().notnull().all("variable").values
    np.testing.assert_array_equal(cube.dsm.predict(model).ensemble_median.notnull(), complete)
    strict = cube.dsm.predict(model, edge="strict", bands=["di", "valid_mask"], tile_size=11)
    np.testing.assert_array_equal(strict.valid_mask, minimum_filter(complete, 7, mode="constant"))
    np.testing.assert_array_equal(strict.di.notnull(), strict.valid_mask)
    strict_model = quick_fit(make_cube(), points, edge="strict")
    assert make_cube().dsm.predict(strict_model).ensemble_median.count() == 24 * 31


def test_building_computes_nothing_and_holds_the_model_once(tmp_path, cube, model):
    with forbid_computing():
        maps = cube.dsm.predict(model, tile_size=4)
    assert maps.di.data.npartitions == 80
    (optimised,) = dask.optimize(maps)
    for graph in (maps.__dask_graph__(), optimised.__dask_graph__()):
        held = [task for task in dict(graph).values() if isinstance(getattr(task, "value", task), BandSet)]
        assert len(held) == 1

    cube.to_netcdf(tmp_path / "cube.nc")
    with xr.open_dataset(tmp_path / "cube.nc") as unchunked:
        lazy = unchunked.dsm.predict(model)
        assert not any(unchunked[name].variable._in_memory for name in cube)
        assert_same_map(lazy.compute(), maps.compute())


def test_only_what_is_asked_for_is_computed(monkeypatch, cube, model):
    calls = []
    for owner, name in [(NetworkEngine, "predict_tile"), (Dissimilarity, "find_neighbours")]:
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, original=original, name=name: calls.append(name) or original(*a))

    def count_calls(**options):
        calls.clear()
        cube.dsm.predict(model, tile_size=20, probe=False, **options).compute()
        return calls.count("predict_tile"), calls.count("find_neighbours")

    assert count_calls() == (4, 4)
    assert count_calls(bands=["pi90_cv_constant_lower", "smeared_mean_global"]) == (4, 0)
    assert count_calls(bands=["pi90_cv_plus_constant_lower", "pi95_cv_plus_constant_upper"]) == (4 * 3, 0)
    assert count_calls(bands="aoa") == (0, 4)
    cube.ndvi[:20] = np.nan
    assert count_calls() == (2, 2)


def test_two_models_in_one_graph_stay_apart(cube, model):
    first, second = (cube.dsm.predict(m, probe=False).ensemble_median for m in (model, with_random_weights(model)))
    np.testing.assert_array_equal(first - second, first.values - second.values)
    assert abs(first - second).max() > 1


def test_a_cluster_of_two_processes_gives_the_same_model_and_map(tmp_path, cube, points, model):
    with_holes(cube, 0).rio.to_raster(tmp_path / "cube.tif")
    stored = xs.open_predictors(tmp_path / "cube.tif", categorical="geology")
    threaded = stored.dsm.predict(model, tile_size=16).compute()
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(processes=True, **options) as cluster, Client(cluster):
        trained_there = quick_fit(cube, points, transform="log1p", units="g kg-1", seeds=3)
        distributed = stored.dsm.predict(trained_there, tile_size=16).compute()
    xr.testing.assert_identical(distributed, threaded)


@pytest.mark.parametrize("ascending", [False, True])
def test_maps_are_georeferenced_and_written_by_plain_xarray(tmp_path, cube, model, ascending):
    cube = with_holes(cube, 1)
    maps = (cube.sortby("y") if ascending else cube).dsm.predict(model, tile_size=14)
    assert list(maps) == ["ensemble_median", "ensemble_sd", "smeared_mean", "pi90_lower", "pi90_upper", "di", "aoa"]
    assert [maps[band].units for band in maps] == ["g kg-1"] * 5 + ["1"] * 2
    assert all(maps[band].rio.crs == UTM and maps[band].long_name for band in maps)
    maps.to_zarr(tmp_path / "maps.zarr")
    maps.to_netcdf(tmp_path / "maps.nc")
    for name in ("maps.zarr", "maps.nc"):
        with xr.open_dataset(tmp_path / name, decode_coords="all") as stored:
            assert stored.rio.crs == UTM
            assert_same_map(stored[list(maps)], maps, 0, 0)
    maps.rio.to_raster(tmp_path / "maps.tif")
    with rasterio.open(tmp_path / "maps.tif") as raster:
        assert np.isnan(raster.nodata)
        assert raster.xy(0, 0) == (maps.x[0], maps.y[0])
        np.testing.assert_array_equal(raster.read(), maps.to_dataarray())


def test_a_map_keeps_the_names_of_the_axes():
    cube = make_cube(west=10, north=50, cell=0.01, crs="EPSG:4326")
    model = quick_fit(cube, make_points(cube))
    maps = cube.rename(x="lon", y="lat").dsm.predict(model)
    assert maps.di.dims == ("lat", "lon")
    assert maps.di.rio.bounds() == pytest.approx(cube.rio.bounds())


def test_bad_mapping_calls(cube, model):
    with pytest.raises(ValueError, match="resolution of 200 × 200 m, but the model was trained at 100 × 100 m"):
        cube.isel(x=slice(None, None, 2), y=slice(None, None, 2)).dsm.predict(model)
    with pytest.raises(ValueError, match="The samples have a resolution of 50"):
        model.predict(make_cube(cell=50).dsm.prepare(make_points(make_cube(cell=50)), "soc", windows=7))
    with pytest.raises(ValueError, match="Unknown band 'median'"):
        cube.dsm.predict(model, bands=["median"])
    with pytest.raises(TypeError, match=r"run\.finalize\(\)"):
        cube.dsm.predict(xs.example_run())
