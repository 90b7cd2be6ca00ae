"""An extent gives exactly that part of the whole map."""

import dask.array as da
import geopandas as gpd
import numpy as np
import pytest
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from zarr.storage import MemoryStore

from tests.helpers import (
    NORTH,
    UTM,
    WEST,
    assert_same_map,
    forbid_computing,
    make_cube,
    make_points,
    on_grid,
    quick_fit,
)

BANDS = ["ensemble_median", "di"]


@pytest.fixture(scope="module")
def world():
    cube = make_cube(18, 36, west=-180, north=90, cell=10, crs="EPSG:4326")
    model = quick_fit(cube, make_points(cube))
    return cube, model, cube.dsm.predict(model, bands=BANDS).compute()


@given(st.integers(-3, 29), st.integers(-3, 36), st.integers(4, 33), st.integers(4, 40), st.booleans(), st.booleans())
def test_bounds(model, top, left, rows, columns, ascending, stored):
    cube = (make_cube().sortby("y") if ascending else make_cube()).chunk(11)
    west = WEST + 100 * left
    north = NORTH - 100 * top
    east = west + 100 * columns
    south = north - 100 * rows
    extent = (west, south, east, north)
    part = cube.dsm.predict(model, bands=BANDS, extent=extent, tile_size=9, store=MemoryStore() if stored else None)
    whole = cube.dsm.predict(model, bands=BANDS).compute()
    inside = whole.sel(x=(whole.x > west) & (whole.x < east), y=(whole.y > south) & (whole.y < north))
    xr.testing.assert_allclose(part.drop_vars("spatial_ref"), inside.drop_vars("spatial_ref"), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("store", [None, MemoryStore], ids=["lazy", "stored"])
def test_polygons_in_another_crs_keep_their_real_neighbours(cube, model, store):
    ring = (
        shapely.Point(WEST + 1820, NORTH - 1470)
        .buffer(1100)
        .difference(shapely.Point(WEST + 1800, NORTH - 1500).buffer(720))
    )
    extent = gpd.GeoDataFrame(geometry=[ring], crs=UTM).to_crs("EPSG:4326")
    part = cube.dsm.predict(model, bands=BANDS, extent=extent, tile_size=5, store=store and store())
    whole = cube.dsm.predict(model, bands=BANDS).compute().sel(x=part.x, y=part.y)
    assert part.sizes == {"x": 22, "y": 22}
    assert_same_map(part[BANDS], whole.where(shapely.contains_xy(ring, *np.meshgrid(part.x, part.y))))


@pytest.mark.parametrize("store", [None, MemoryStore], ids=["lazy", "stored"])
@pytest.mark.parametrize(
    ("extent", "longitudes"),
    [
        ((150, -30, -160, 40), [155, 165, 175, 185, 195]),
        ((-180, -30, -150, 40), [185, 195, 205]),
        ((200, -30, 220, 40), [205, 215]),
        (shapely.MultiPolygon([shapely.box(160, -30, 180, 40), shapely.box(-180, -30, -170, 40)]), [165, 175, 185]),
        ((0, -30, 360, 40), range(185, 545, 10)),
        (None, range(185, 545, 10)),
    ],
)
def test_global_grids_wrap(world, store, extent, longitudes):
    cube, model, whole = world
    part = cube.chunk(10).dsm.predict(model, bands=BANDS, extent=extent, tile_size=8, store=store and store())
    np.testing.assert_array_equal(part.x % 360, np.mod(longitudes, 360))
    assert (np.diff(part.x) == 10).all()
    assert_same_map(part[BANDS], whole.sel(y=part.y, x=(part.x + 180) % 360 - 180))


def test_a_part_of_a_huge_cube_has_a_small_graph(model):
    reads = []

    def read(block_info):
        reads.append(1)
        return np.full(block_info[None]["chunk-shape"], 10, "float32")

    layer = da.map_blocks(read, chunks=((500,) * 116, (500,) * 320), meta=np.empty((0, 0), "float32"))
    huge = on_grid(dict.fromkeys(model.predictors, layer))
    with forbid_computing():
        part = huge.dsm.predict(model, extent=(WEST + 1e6, NORTH - 1.02e6, WEST + 1.02e6, NORTH - 1e6))
    assert part.compute().di.shape == (200, 200)
    assert len(reads) == 4


def test_bad_extents(cube, model):
    for extent, message in [
        ((10, 40, 11, 41), "holds no cell of the cube"),
        ((WEST + 500, NORTH, WEST, NORTH - 500), r"\(west, south, east, north\)"),
        (shapely.Point(WEST, NORTH), "polygons"),
    ]:
        with pytest.raises(ValueError, match=message):
            cube.dsm.predict(model, extent=extent)


@pytest.mark.parametrize(
    ("polygon", "crs", "shape"),
    [
        (gpd.GeoSeries([shapely.box(160, -20, 200, 20)], crs=4326).to_crs(3832)[0], 3832, (4, 4)),
        (shapely.Point(0, 0).buffer(2.2e6), 3031, (2, 36)),
    ],
)
def test_polygons_across_the_seam_and_round_a_pole(world, polygon, crs, shape):
    cube, model, _ = world
    part = cube.dsm.predict(model, bands="di", extent=gpd.GeoSeries([polygon], crs=crs)).di
    assert part.shape == shape
    assert part.notnull().all()


def test_polygons_far_larger_than_the_cube(cube, model):
    countries = gpd.GeoSeries([shapely.box(-170, -60, 90, 80), shapely.box(100, -5, 110, 5)], crs=4326)
    assert cube.dsm.predict(model, bands="di", extent=countries).di.count() == 30 * 37
