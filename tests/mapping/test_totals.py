"""Totals of a map by region, and their intervals."""

from functools import partial

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import fitted_model, make_cube, make_points, on_grid, quick_fit
from tests.samples.test_depths import CUBE, OPTIONS, SOIL, make_layers
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.mapping.totals import error_field
from xsoilcnn.targets.scales import Transform
from xsoilcnn.uncertainty.aggregation import ErrorField
from xsoilcnn.uncertainty.block_moments import BlockMoments, block_sums
from xsoilcnn.uncertainty.variogram import Variogram

EQUAL_AREA = "EPSG:3035"
WEST = 4_321_000
NORTH = 3_210_000
PLANE = make_cube(west=WEST, north=NORTH, crs=EQUAL_AREA)
WHOLE = shapely.box(*PLANE.rio.bounds())


@pytest.fixture(scope="module")
def model_and_maps():
    points = make_points(PLANE, 200)
    points["soc"] *= np.exp(0.5 * np.sin(points.geometry.x / 200) * np.cos(points.geometry.y / 200))
    model = quick_fit(PLANE, points, model=Ridge(), transform="log", units="t ha-1")
    return model, PLANE.dsm.predict(model).compute()


def map_of_ones(shape, **placement):
    return on_grid({"smeared_mean": np.ones(shape)}, **placement)


def in_degrees(*shapes):
    return gpd.GeoSeries(shapes, crs=4326)


@pytest.mark.filterwarnings("ignore:Of 1 totals")
@given(st.integers(0, 2**16), st.integers(7, 40), st.integers(7, 40), st.booleans())
def test_totals_equal_cell_by_cell_intersections_for_any_chunks(model_and_maps, seed, rows, columns, ascending):
    model, maps = model_and_maps
    rng = np.random.default_rng(seed)
    maps = maps.assign(smeared_mean=maps.smeared_mean.where(rng.random(maps.aoa.shape) > 0.1))
    maps["aoa"] = maps.aoa * (rng.random(maps.aoa.shape) > 0.3)
    corners = (WEST, NORTH) + rng.uniform(-300, 3500, (8, 2)) * (1, -1)
    shape = shapely.multipoints(corners).convex_hull - shapely.Point(corners.mean(axis=0)).buffer(250)
    x, y = np.meshgrid(maps.x, maps.y)
    area = shapely.area(shapely.box(x - 50, y - 50, x + 50, y + 50) & shape) * maps.smeared_mean.notnull().values
    turned = (maps.isel(y=slice(None, None, -1)).transpose() if ascending else maps).chunk(y=rows, x=columns)
    table = turned.dsm.totals(shape, model, area_units="ha")
    total = np.nansum(area * maps.smeared_mean.values)
    outside = area[maps.aoa == 0].sum()
    expected = [
        area.sum() / 1e4,
        total / 1e4,
        total / area.sum(),
        outside / area.sum(),
        (shape.area - area.sum()) / 1e4,
    ]
    np.testing.assert_allclose(table[["area", "total", "mean", "outside_aoa", "unmapped_area"]].iloc[0], expected, 1e-5)
    pd.testing.assert_frame_equal(table, maps.dsm.totals(shape, model, area_units="ha"), rtol=1e-6)


@pytest.mark.parametrize("shape", [WHOLE, shapely.Point(WEST + 900, NORTH - 900).buffer(400)], ids=["all", "disc"])
def test_the_interval_equals_the_double_sum_over_cells_and_profiles(model_and_maps, shape):
    model, maps = model_and_maps
    field = error_field(fitted_model(model), 0)
    row = maps.dsm.totals(shape, model).iloc[0]
    x, y = (axis.ravel() for axis in np.meshgrid(maps.x, maps.y))
    weights = shapely.area(shapely.box(x - 50, y - 50, x + 50, y + 50) & shape) * maps.smeared_mean.values.ravel()
    points = np.vstack([np.column_stack([x, y]), model.predictions[["x", "y"]]])
    signed = np.r_[weights / weights.sum(), np.full(200, -1 / 200)]
    semivariance = model.variogram()(cdist(points, points)) - model.variogram().nugget + field.fields[0].nugget
    np.fill_diagonal(semivariance, 0)
    spread = np.sqrt(np.log1p(field.bias**2 - signed @ semivariance @ signed))
    assert np.log(row.upper / row.lower) == pytest.approx(2 * 1.6449 * spread, rel=0.02)
    assert row.lower < row.total < row.upper < maps.dsm.totals(shape, model, level=0.99).upper[0]


@pytest.mark.parametrize("reach", [0.01, 2, 5, 20, 500])
def test_blocks_give_the_variance_of_all_their_cells(reach):
    rng = np.random.default_rng(0)
    points = np.indices((40, 40)).reshape(2, -1).T.astype(float)
    weights = rng.uniform(0.5, 2, 1600)
    moments = BlockMoments(block_sums((points // 2 @ [20, 1]).astype(int), 400, weights, points + 5e6 / 100))
    dense = 0.3 * np.eye(1600) + np.exp(-((cdist(points, points) / reach) ** 2))
    expected = weights @ dense @ weights / weights.sum() ** 2
    assert moments.variance(0.3, np.ones(1), np.array([float(reach)])) == pytest.approx(expected, rel=0.03)


def test_the_variogram_counts_every_pair_and_follows_the_true_one(ax):
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 1000, (1200, 2))
    values = np.linalg.cholesky(np.exp(-cdist(points, points) / 30) + 0.5 * np.eye(1200)) @ rng.normal(size=1200)
    variogram = Variogram.fit(points, values, "$<b>$")
    table = variogram.table
    order = np.argsort(pdist(points))
    classes = np.split((pdist(values[:, None]) ** 2 / 2)[order], table.pairs.cumsum())[:-1]
    np.testing.assert_allclose(table.semivariance, [pairs.mean() for pairs in classes])
    lags = np.array([10, 30, 100, 400])
    np.testing.assert_allclose(variogram(lags), 1.5 - np.exp(-lags / 30), rtol=0.15)
    assert "<b>" not in variogram._repr_html_()
    assert r"\$<b>\$" in variogram.plot(ax).get_title()
    with pytest.raises(ValueError, match="too few places"):
        Variogram.fit(np.repeat(points[:2], 20, axis=0), values[:40])


def test_intervals_cover_known_means_where_independent_cells_do_not():
    rng = np.random.default_rng(0)
    cells = np.indices((36, 36)).reshape(2, -1).T.astype(float)
    root = np.linalg.cholesky(np.exp(-cdist(cells, cells) / 4) + 0.3 * np.eye(len(cells)))
    regions = (cells // 12 @ [3, 1]).astype(int)
    covered = []
    naive = []
    for truth in (root @ rng.normal(size=(len(cells), 100))).T:
        seen = rng.choice(len(cells), 128, replace=False)
        mean = truth[seen].mean()
        folds = regions[seen] % 4
        held_out = np.array([truth[seen][folds != fold].mean() for fold in range(4)])[folds]
        field = ErrorField.fit(cells[seen], truth[seen], held_out, folds, Transform(), (-np.inf, np.inf), "z")
        for inside in [regions >= 0, *(regions == region for region in (0, 4, 5))]:
            n_cells = inside.sum()
            lower, upper = field.bounds(
                mean,
                field.standard_error(
                    block_sums(np.arange(n_cells) // 2, n_cells, np.ones(n_cells), cells[inside]), n_cells
                ),
                0.9,
            )
            covered.append(lower <= truth[inside].mean() <= upper)
            naive.append(abs(truth[inside].mean() - mean) <= 1.645 * truth[seen].std() / np.sqrt(n_cells))
    assert 0.85 <= np.mean(covered) <= 0.95
    assert np.mean(naive) < 0.45


@pytest.mark.field_case(28)
def test_degree_cells_have_their_true_areas_in_any_turn_of_the_globe(model_and_maps):
    world = map_of_ones((180, 360), west=0, north=90, cell=1, crs=4326)
    model = model_and_maps[0]
    boxes = shapely.box([10, -60, -0.5, -180], [0, 60, 0, -90], [11, -59, 0.5, 180], [1, 61, 1, 90])
    table = world.dsm.totals(in_degrees(*boxes), model, area_units="km2")
    np.testing.assert_allclose(table["area"], [12_308, 6_123, 12_308, 510_065_622], rtol=1e-4)
    assert table.unmapped_area.tolist() == [0] * 4
    field = world.dsm.totals(in_degrees(shapely.box(5.1, 70.1, 5.2, 70.2)), model)
    assert field.unmapped_area[0] == 0
    fiji = gpd.GeoSeries([shapely.box(1.9e6, 3.9e6, 2.3e6, 4.1e6)], crs=3460)
    assert world.dsm.totals(fiji, model)["area"][0] == pytest.approx(8e10, rel=2e-3)


def test_polar_regions_and_interrupted_maps(model_and_maps):
    world = map_of_ones((180, 360), west=-180, north=90, cell=1, crs=4326)
    cap = shapely.Point(0, 0).buffer(1e6)
    holed = shapely.box(-8e5, 2e5, -1e5, 8e5) - shapely.box(-6e5, 3e5, -2e5, 7e5)
    regions = gpd.GeoSeries([cap, holed, cap - holed], crs=6931)
    np.testing.assert_allclose(world.dsm.totals(regions, model_and_maps[0])["area"], regions.area, rtol=2e-3)
    homolosine = map_of_ones((175, 401), west=-20_050_000, north=8_750_000, cell=1e5, crs="ESRI:54052")
    across_a_cut = in_degrees(shapely.box(-40, -50, 0, -10))
    areas = [maps.dsm.totals(across_a_cut, model_and_maps[0])["area"][0] for maps in (homolosine, world)]
    assert areas[0] == pytest.approx(areas[1], rel=0.02)
    with pytest.raises(ValueError, match="tears or repeats it"):
        homolosine.dsm.totals(in_degrees(shapely.box(-60, 45, -20, 70)), model_and_maps[0])  # Greenland is on it twice


def test_a_projection_that_stretches_areas_does_not_stretch_totals(model_and_maps):
    mercator = map_of_ones((60, 50), west=1.1e6, north=8.65e6, cell=5000, crs=3857)
    box = shapely.box(10, 60, 11, 61)
    table = mercator.dsm.totals(in_degrees(box, shapely.box(-170, -61, -169, -60)), model_and_maps[0])
    true = abs(Geod(ellps="WGS84").geometry_area_perimeter(box.segmentize(0.01))[0])
    np.testing.assert_allclose(table[["area", "unmapped_area"]], [[true, 0], [np.nan, true]], rtol=1e-4)
    assert table.outside_aoa.isna().all()


def test_regions_off_the_map_are_missing_and_half_off_ones_say_so(model_and_maps, tmp_path, caplog):
    model, maps = model_and_maps
    moved = shapely.affinity.translate
    bow_tie = shapely.Polygon([(WEST, NORTH), (WEST + 200, NORTH - 200), (WEST + 200, NORTH), (WEST, NORTH - 200)])
    shapes = {"half": moved(WHOLE, 1850), "beside": moved(WHOLE, 3700), "far": moved(WHOLE, 1e5), "none": None}
    regions = gpd.GeoDataFrame({"name": [*shapes, "crossed"]}, geometry=[*shapes.values(), bow_tie], crs=EQUAL_AREA)
    regions.to_crs(4326).to_file(tmp_path / "regions.gpkg")
    table = maps.dsm.totals(tmp_path / "regions.gpkg", model, label="name", area_units="ha")
    assert "3 have no mapped cell, and 1 leave" in caplog.text
    assert table.loc[["beside", "far", "none"], :"outside_aoa"].isna().all(axis=None)
    np.testing.assert_allclose(table.unmapped_area, [555, 1110, 1110, 0, 0], rtol=1e-3)
    np.testing.assert_allclose(table["area"][["half", "crossed"]], [555, 2], rtol=1e-3)
    assert set(table.total_units) == {"t"}
    assert maps.dsm.totals(shapes["far"], model).total.isna().all()


def test_a_map_in_tonnes_a_hectare_sums_to_tonnes_whatever_the_areas_units(model_and_maps):
    model, maps = model_and_maps
    for units, area in {"m2": 1.11e7, "ha": 1110, "km2": 11.1}.items():
        row = maps.dsm.totals(WHOLE, model, area_units=units).iloc[0]
        assert (row["area"], row.total_units) == (pytest.approx(area), "t")
        assert row.total == pytest.approx(float(maps.smeared_mean.sum()))  # a cell is a hectare
        assert [row.lower, row.upper] == pytest.approx([1110 * row.mean_lower, 1110 * row.mean_upper])


def test_a_lazy_map_runs_once_and_only_under_the_regions(model_and_maps, monkeypatch):
    model, maps = model_and_maps
    tiles = []
    compute = BandSet.compute
    monkeypatch.setattr(BandSet, "compute", lambda *a, **k: tiles.append(1) or compute(*a, **k))
    shape = shapely.box(WEST + 500, NORTH - 900, WEST + 1500, NORTH - 100)
    lazy = PLANE.dsm.predict(model, tile_size=10, probe=False)
    pd.testing.assert_frame_equal(lazy.dsm.totals(shape, model), maps.dsm.totals(shape, model), rtol=1e-6)
    assert len(tiles) == 2


def test_targets_depths_and_times_each_get_a_row():
    model = quick_fit(CUBE, make_layers(), SOIL, model=Ridge(), **OPTIONS)
    shape = shapely.box(*CUBE.rio.bounds())
    years = CUBE.assign(ndvi=xr.concat([CUBE.ndvi, CUBE.ndvi + 0.3], pd.Index([2020, 2030], name="year")))
    maps = years.dsm.predict(model, bands=["ensemble_median", "smeared_mean", "aoa"], probe=False).compute()
    table = maps.transpose("year", ...).dsm.totals([shape], model)
    assert table.index.names == ["region", "target", "depth", "year"]
    np.testing.assert_allclose(table["mean"], maps.smeared_mean.mean(["y", "x"]).values.ravel(), rtol=1e-5)
    np.testing.assert_allclose(table.outside_aoa[:2], 1 - maps.aoa.mean(["y", "x"]), atol=1e-5)
    medians = maps.sel(target=["ph"]).dsm.totals([shape], model, band="ensemble_median")
    for name, band, among_all in [("clay", "smeared_mean", table), ("ph", "ensemble_median", medians)]:
        alone = maps.sel(target=name, depth="5-15cm", year=2030).dsm.totals(shape, model, band=band)
        np.testing.assert_allclose(
            alone.loc[0, :"outside_aoa"].astype(float), among_all.loc[0, name, "5-15cm", 2030][:6].astype(float)
        )


@pytest.mark.parametrize(
    ("bands", "regions", "options", "message"),
    [
        (["ensemble_median"], WHOLE, {}, "back-transformed median.*maps.dsm.smear"),
        (None, WHOLE, {"band": "ensemble_median"}, "back-transformed median"),
        (None, WHOLE, {"band": "pi90_upper"}, "is no mean"),
        (["aoa"], WHOLE, {}, "has no mean"),
        (None, WHOLE, {"area_units": "acre"}, "area_units must be"),
        (None, WHOLE, {"level": 90}, "level must be"),
        (None, WHOLE.centroid, {}, "'Point' geometries"),
        (None, gpd.GeoSeries([WHOLE]), {}, "no CRS"),
        (None, in_degrees(WHOLE), {}, "too large for their CRS"),
        (None, [], {}, "one or more polygons"),
    ],
)
def test_bad_requests_are_refused(model_and_maps, bands, regions, options, message):
    model, maps = model_and_maps
    with pytest.raises(ValueError, match=message):
        maps[bands or list(maps)].dsm.totals(regions, model, **options)


def test_another_models_map_is_refused(model_and_maps):
    other = quick_fit(PLANE, make_points(PLANE).rename(columns={"soc": "zinc"}), "zinc", model=Ridge())
    with pytest.raises(ValueError, match="targets are not the model's"):
        model_and_maps[1].dsm.totals(WHOLE, other)


@pytest.mark.parametrize(
    ("units", "factor", "mass"), [("kg/m2", 0.1, "kg"), ("g C m-2", 100, "g C"), ("Mg/ha", 1, "Mg")]
)
def test_totals_follow_the_bands_units(model_and_maps, units, factor, mass):
    model, maps = model_and_maps
    band = (maps.smeared_mean * factor).assign_attrs(maps.smeared_mean.attrs, units=units)
    table = maps.assign(smeared_mean=band).dsm.totals(WHOLE, model)
    expected = maps.dsm.totals(WHOLE, model)
    per_tonne = {"kg": 1e3, "g C": 1e6, "Mg": 1}[mass]
    amounts = ["total", "lower", "upper"]
    means = ["mean", "mean_lower", "mean_upper"]
    assert table.total_units.item() == mass
    np.testing.assert_allclose(table[amounts], expected[amounts] * per_tonne, rtol=1e-5)
    np.testing.assert_allclose(table[means], expected[means] * factor, rtol=1e-5)
    with pytest.raises(ValueError, match="units are 'g/kg' and the model's 't ha-1'"):
        maps.assign(smeared_mean=band.assign_attrs(units="g/kg")).dsm.totals(WHOLE, model)


def test_only_the_model_that_made_a_map_may_sum_or_smear_it(tmp_path, model_and_maps):
    model, maps = model_and_maps
    other = quick_fit(PLANE, make_points(PLANE, 150), model=Ridge(), transform="log", units="t ha-1")
    model.save(tmp_path / "model")
    maps.to_netcdf(tmp_path / "map.nc")
    maps.dsm.to_cog(tmp_path / "cogs")
    copies = [
        maps[["smeared_mean", "ensemble_median"]].drop_attrs(deep=False),
        PLANE.dsm.predict(model, store=tmp_path / "map.zarr"),
        xr.load_dataset(tmp_path / "map.nc"),
        xs.open_predictors(tmp_path / "cogs"),
    ]
    for copy in copies:
        total = copy.dsm.totals(WHOLE, xs.load_model(tmp_path / "model")).total.item()
        assert total == pytest.approx(maps.dsm.totals(WHOLE, model).total.item())
        for use in (partial(copy.dsm.totals, WHOLE), copy.dsm.smear):
            with pytest.raises(ValueError, match="made by another model"):
                use(other)


def test_polygons_without_a_crs_are_refused_wherever_they_are_given(model_and_maps):
    model, maps = model_and_maps
    bare = gpd.GeoSeries([WHOLE])
    samples = PLANE.dsm.prepare(make_points(PLANE), "soc", windows=1)
    for use in (
        lambda: maps.dsm.totals(bare, model),
        lambda: PLANE.dsm.predict(model, extent=bare),
        lambda: xs.geodist(samples, bare),
    ):
        with pytest.raises(ValueError, match="have no CRS.*set_crs"):
            use()
