import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import xsoilcnn as xs
from tests.helpers import NORTH, TINY, UTM, WEST, indexed_cube, make_cube, points_at, points_in_cells, quick_fit
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.samples import patches, prepare


def as_table(points):
    return pd.DataFrame({"x": points.geometry.x, "y": points.geometry.y, "soc": points.soc})


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 3, 9, 41]), st.integers(0, 99))
def test_patches_equal_slices_of_the_padded_cube(rows_per_chunk, columns_per_chunk, window, seed):
    cube = make_cube(70, 100)
    rows, columns = np.random.default_rng(seed).integers(0, (70, 100), (25, 2)).T
    chunked = cube.chunk(y=max(rows_per_chunk, 8), x=max(columns_per_chunk, 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "VALUES_IN_MEMORY", seed % 2 * 10**9)
        samples = chunked.dsm.prepare(points_in_cells(cube, rows, columns), "soc", windows=window)
    padded = np.pad(cube.to_dataarray().values, [(0, 0), *[(window // 2,) * 2] * 2], constant_values=np.nan)
    expected = [padded[:, r : r + window, c : c + window] for r, c in zip(rows, columns, strict=True)]
    np.testing.assert_array_equal(samples.patches, expected)
    assert samples.patches.dtype == np.float32


@pytest.mark.parametrize(("where", "readings"), [("memory", 1), ("store", 1), ("too large for memory", 2)])
def test_patches_read_only_the_chunks_that_they_touch(monkeypatch, tmp_path, where, readings):
    monkeypatch.setattr(patches, "VALUES_PER_CHUNK", 100)
    if readings == 2:
        monkeypatch.setattr(prepare, "VALUES_IN_MEMORY", 0)
    reads = []
    cube = indexed_cube(128, 128)
    cube.column[6, 6] = np.nan
    lazy = cube.row.chunk(32).data
    counted = lazy.map_blocks(lambda block: reads.append(block[0, 0]) or block, meta=lazy._meta)
    points = points_in_cells(cube, [100, 5, 6, 7, 95, 0], [110, 5, 6, 7, 110, 0]).assign(note="a")
    store = tmp_path / "samples.zarr" if where == "store" else None
    samples = cube.chunk(32).assign(row=(("y", "x"), counted)).dsm.prepare(points, "soc", windows=5, store=store)
    assert sorted(reads) == [0, 64, 96]
    assert samples.patches.chunks[0] == (2, 2, 1)
    xr.testing.assert_identical(samples.compute(), cube.dsm.prepare(points, "soc", windows=5).compute())
    assert len(reads) == 3 * readings
    if store:
        xr.testing.assert_identical(xr.open_zarr(store), samples)
        with pytest.raises(FileExistsError, match="already holds samples"):
            cube.dsm.prepare(points, "soc", windows=5, store=store)


def test_dropped_points_and_what_each_predictor_cost():
    cube = indexed_cube()
    cube.row[1, 1:3] = np.nan
    cube.column[1, 2] = np.nan
    points = points_in_cells(cube, [1, 1, 5, 5, 5, 5, 5, 6], [1, 2, 3, 4, 5, 6, 7, 8])
    points = points.assign(soc=[1, 1, np.nan, 0, 1, 1, 1, 1], pit=[*"abcd", None, *"fgh"]).set_axis([*"ABCDEFGH"])
    points.loc["F", "geometry"] = None
    samples = cube.dsm.prepare(points, "soc", windows=3, target_min=0, profile="pit")
    assert samples["sample"].values.tolist() == ["G", "H"]
    assert samples.dsm.dropped.reason.to_dict() == {
        "A": "missing predictor",
        "B": "missing predictor",
        "C": "missing target",
        "D": "target at or below target_min",
        "E": "missing profile id",
        "F": "missing coordinates",
    }
    assert samples.dsm.dropped.predictors["B"] == "row, column"
    assert samples.dsm.quality[["points_lost", "points_lost_alone"]].values.tolist() == [[2, 1], [1, 0]]


def test_strict_edges_need_the_whole_window():
    cube = indexed_cube()
    cube.row[5, 5] = np.nan
    points = points_in_cells(cube, [0, 4, 3, 1], [7, 4, 3, 1])
    assert cube.dsm.prepare(points, "soc", windows=3).sizes["sample"] == 4
    strict = cube.dsm.prepare(points, "soc", windows=3, edge="strict")
    assert strict.dsm.dropped.reason.to_dict() == {0: "incomplete window", 1: "incomplete window"}


def test_predictor_types(cube, points):
    cube = cube.assign(forest=cube.ndvi > 0.5, clay_pct=cube.ndvi * 200, sand_pct=cube.ndvi * 100)
    samples = cube.dsm.prepare(points, "soc", windows=1, percentage=".*_pct", na_below={"elevation": 300})
    assert samples.dsm.quality.type.tolist() == [
        *["continuous", "continuous", "categorical", "dummy", "percentage", "percentage"]
    ]
    assert samples.patches.sel(predictor="clay_pct").max() > 100, "patches stay raw"
    assert samples.patches.sel(predictor="elevation").min() > 300
    assert len(samples.dsm.dropped) > 0
    assert "dummy" not in cube.dsm.prepare(points, "soc", windows=1, dummy=()).predictor_type


def test_the_encoding_against_plain_numpy():
    predictors = [
        Predictor("a", na_below=-5),
        Predictor("b", "percentage", limits=(0, 100)),
        Predictor("c", "dummy"),
        Predictor("d", "categorical"),
        Predictor("e"),
    ]
    training = np.float32([[1, 10, 0, 3, 7], [2, 120, 1, 9, 7], [6, 40, 1, 3, 7], [3, 50, 1, 3, 7]])
    encoding = Encoding.fit(predictors, training)
    new = np.float32([[5, 130, 0, 9, 1], [-5, np.nan, np.inf, np.nan, 7], [3, -8, 1, 4, 7]])
    expected = [[2 / np.std([1, 2, 6, 3], ddof=1), 0.5, -0.75, -0.75, 0.75], [0] * 5, [0, -0.5, 0.25, -0.75, -0.25]]
    np.testing.assert_allclose(encoding.encode_table(new), expected, atol=1e-6)
    assert encoding.find_unseen(new[[0, 2]]).sum(axis=1).tolist() == [0, 1]
    assert Encoding.from_dict(encoding.to_dict()) == encoding


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
def test_samples_round_trip_with_any_columns(tmp_path, cube, points, suffix):
    n = len(points)
    points = points.rename(columns={"soc": "SOC (g/kg)"}).assign(
        fold=np.arange(n) % 3,
        sample=np.arange(n) % 4,
        ndvi=-1.0,
        x="text",
        Y=1,
        **{"%clay": 3, "born": pd.array(["2020-01-02"] * n, "date32[pyarrow]")},
        note=["Åland", None] * (n // 2),
        kind=pd.Categorical(["a", "b", None] * (n // 3)),
        count=pd.array([1, None] * (n // 2), "Int64"),
        limed=pd.array([True, None] * (n // 2), "boolean"),
        day=pd.date_range("2020-01-01", periods=n, tz="Europe/Berlin"),
    )
    points.loc[3, "SOC (g/kg)"] = np.nan
    samples = cube.chunk(16).dsm.prepare(points, "SOC (g/kg)", windows=(3, 7), transform="log")
    assert {"fold", "ndvi", "note", "sample_column", "x_column", "Y_column", "clay"} <= set(samples.coords)
    path = tmp_path / f"samples.{suffix}"
    samples.to_zarr(path) if suffix == "zarr" else samples.to_netcdf(path)
    with xr.open_dataset(path, chunks={}) as stored:
        xr.testing.assert_identical(stored, samples)
        pd.testing.assert_frame_equal(stored.dsm.dropped, samples.dsm.dropped)
        options = {"resampling": xs.RegionCV("sample", test_frac=0), "n_seeds": 1}
        first, second = (s.dsm.train(TINY, **options).predictions for s in (samples, stored))
    pd.testing.assert_frame_equal(first, second)
    assert first.fold.tolist() == (first.index % 4).tolist()


@pytest.mark.parametrize("suffix", ["gpkg", "geojson", "parquet", "shp", "csv", "semicolons.csv"])
def test_point_files(tmp_path, cube, points, suffix):
    path = tmp_path / f"points.{suffix}"
    if suffix.endswith("csv"):
        as_table(points).to_csv(path, index=False, sep=";" if "semi" in suffix else ",", encoding="utf-8-sig")
    else:
        points.to_parquet(path) if suffix == "parquet" else points.to_file(path)
    xr.testing.assert_allclose(
        cube.dsm.prepare(path, "soc", windows=3, crs=UTM).patches.reset_coords(drop=True),
        cube.dsm.prepare(points, "soc", windows=3).patches.reset_coords(drop=True),
    )


def test_single_multipoints_are_points(cube, points):
    multi = points.set_geometry([shapely.MultiPoint([point]) for point in points.geometry], crs=UTM)
    xr.testing.assert_identical(cube.dsm.prepare(multi, "soc", windows=1), cube.dsm.prepare(points, "soc", windows=1))


def test_subsampling_keeps_whole_blocks_and_every_stratum():
    rng = np.random.default_rng(0)
    cube = indexed_cube(40, 40)
    rows, columns = np.r_[[[0, 0]], rng.integers(0, 20, (900, 2)), rng.integers(20, 40, (30, 2))].T
    points = points_in_cells(cube, rows, columns, soc=1.0, block=rows // 4 * 10 + columns // 4)
    samples = cube.dsm.prepare(points, "soc", windows=1, subsample={"frac": 0.2, "block_size": 400, "strata": 2000})
    kept = points.index.isin(samples["sample"].values)
    assert not set(points.block[kept]) & set(points.block[~kept])
    assert kept[-30:].all()
    assert 187 <= kept.sum() < 187 + points.block.value_counts().max()
    assert samples.dsm.recipe.options["subsample"]["frac"] == 0.2
    assert set(samples.dsm.dropped.reason) == {"not in the subsample"}
    with pytest.raises(ValueError, match="whole multiple"):
        xs.Subsample(0.2, 400, strata=1000)


def test_a_table_gives_the_model_that_its_cube_would(cube, points):
    from_cube = cube.dsm.prepare(points, "soc", windows=1)
    table = as_table(points).assign(**from_cube.patches.squeeze().to_pandas())
    from_table = xs.from_table(table, "soc", list(cube), crs=UTM, categorical="geology")
    config = xs.CNN(conv_channels=(4,), embedding_dim=8, max_epochs=2)
    models = [s.dsm.train(config, n_seeds=1).finalize(1) for s in (from_cube, from_table)]
    xr.testing.assert_equal(*(cube.dsm.predict(model).compute() for model in models))


def test_text_classes_match_by_label_between_tables(cube, points):
    rng = np.random.default_rng(0)
    table = as_table(points).assign(rock=rng.choice(["chalk", "marl", "sand"], len(points)), rain=rng.random(120))

    def samples_of(rows):
        return xs.from_table(rows, "soc", ["rain", "rock"], crs=UTM, categorical="rock")

    model = samples_of(table).dsm.train(xs.CNN(max_epochs=1), resampling=xs.RandomCV(k=2), n_seeds=1).finalize(1)
    sand = table[table.rock == "sand"]
    joined = xr.concat([samples_of(sand), samples_of(table.drop(sand.index))], "sample")
    assert len(np.unique(joined.patches.sel(predictor="rock"))) == 3
    expected = model.predict(samples_of(table)).sel(sample=sand.index.values)
    xr.testing.assert_allclose(model.predict(samples_of(sand)), expected)
    assert (model.predict(samples_of(sand.assign(rock="basalt"))).aoa == 0).all()
    assert len(np.unique(samples_of(table[:2].assign(rock=["lo\u0308ss", " l\u00f6ss"])).patches[:, 1])) == 1
    with pytest.warns(UserWarning, match="'Marl', 'marl' of 'rock' differ only in case"):
        samples_of(table[:2].assign(rock=["marl", "Marl"]))
    with pytest.raises(ValueError, match="as text"):
        cube.rename(ndvi="rain", geology="rock").dsm.predict(model)
    with pytest.raises(ValueError, match=r"'rock' is not numeric.*categorical="):
        xs.from_table(table, "soc", ["rock"], crs=UTM)
    with pytest.raises(ValueError, match="both a target and a predictor"):
        xs.from_table(table, "soc", ["soc", "rain"], crs=UTM)


@pytest.mark.parametrize(
    ("soc", "options", "message"),
    [
        ([1, 2], {"target": "sok"}, "Unknown target 'sok'. Did you mean 'soc'"),
        (["1.5", "<0.5"], {}, r"'soc' is not numeric.*'<0\.5' in row 1"),
        (["1.234", "2,5"], {}, "'1.234' in row 0.*decimals or thousands"),
        ([True, False], {}, "not numeric"),
        ([0, 2], {"transform": "log"}, r"above 0.*target_min=0, or use transform='log1p'"),
        ([-1, 2], {"transform": "log1p"}, "above -1"),
        ([1, 2], {"transform": "sqrt"}, "transform must be one of"),
        ([-9999, 2], {}, "code for 'not measured'"),
        ([np.nan, np.inf], {}, "No point is left: 2 dropped as 'missing target'"),
        ([1, 2], {"windows": (3, 8)}, "Window 8 is even.*7 or 9"),
        ([1, 2], {"windows": 501}, "past the limit"),
        ([1, 2], {"crs": "EPSG:4326"}, "carry the CRS"),
        ([1, 2], {"categorical": "geolgy"}, "Did you mean 'geology'"),
        ([1, 2], {"percentage": "geology"}, "both categorical and percentage"),
        ([1, 2], {"dummy": ["ndvi"]}, "declared a dummy"),
    ],
)
def test_bad_arguments_name_cause_and_remedy(cube, soc, options, message):
    points = points_at([WEST + 50, WEST + 950], [NORTH - 50] * 2, soc=soc)
    with pytest.raises(ValueError, match=message):
        cube.dsm.prepare(points, **{"target": "soc", "windows": 3} | options)


def test_misplaced_points_say_where_they_are(cube, points):
    with pytest.raises(ValueError, match=r"120 dropped as 'outside the grid'.*Check crs="):
        cube.dsm.prepare(as_table(points), "soc", windows=3, crs="EPSG:32634")
    with (
        pytest.raises(ValueError, match=r"0 of 120 points.*look swapped"),
        pytest.warns(xs.XsoilcnnWarning, match="mislabelled"),
    ):
        cube.dsm.prepare(as_table(points), "soc", windows=3, x="y", y="x", crs=UTM)
    with pytest.raises(ValueError, match="several pairs"):
        cube.dsm.prepare(as_table(points).assign(lon=1, lat=2), "soc", windows=3, crs=UTM)
    with pytest.raises(ValueError, match="'Polygon' geometries"):
        cube.dsm.prepare(points.set_geometry(points.buffer(5)), "soc", windows=3)


def test_too_few_points(cube, points):
    with pytest.raises(ValueError, match=r"Too few points: 8.*at least 20"):
        quick_fit(cube, points[:8])
