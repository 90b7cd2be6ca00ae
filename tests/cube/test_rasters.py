"""What a raster or a Dataset declares is honoured, and a folder loses nothing silently."""

import gzip
import zipfile
from contextlib import nullcontext

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import xarray as xr
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from pyproj import CRS
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

import xsoilcnn as xs
from tests.helpers import CELL, NORTH, UTM, WEST, indexed_cube, on_grid, points_at, write_tif

CELLS = np.arange(12 * 15, dtype="float32").reshape(12, 15)
CLEAN = on_grid({"cell": CELLS})


def assert_on_clean_grid(cube):
    np.testing.assert_allclose(cube.rio.bounds(), CLEAN.rio.bounds(), rtol=0, atol=0.01)


def cells_at(cube, x, y, crs=UTM):
    return cube.dsm.prepare(points_at(x, y, crs), "soc", windows=1).patches.values[:, :, 0, 0].tolist()


def write_as(path, driver, values=CELLS, **options):
    plain = write_tif(path.parent / ".plain.tif", values)
    rasterio.shutil.copy(plain, path, driver=driver, **options)
    plain.unlink()
    return path


def write_netcdf(path, stored, **attrs):
    """The numbers as they are, whatever the attributes say."""
    import netCDF4

    on_grid({"a": np.resize(stored, (2, len(stored)))}).to_netcdf(path)
    with netCDF4.Dataset(path, "a") as file:
        file["a"].setncatts(attrs)
    return path


@pytest.mark.parametrize(("units", "metres"), [("km", 1000), ("US_survey_foot", 1200 / 3937), ("m", 1)])
@pytest.mark.parametrize("has_wkt", [True, False])
def test_axes_in_other_units_with_their_false_origin(tmp_path, units, metres, has_wkt):
    mapping = CRS(UTM).to_cf()
    if not has_wkt:
        del mapping["crs_wkt"]
        mapping["false_easting"] /= metres
    coords = {
        name: (name, CLEAN[axis].values / metres, {"units": units, "axis": axis.upper()})
        for name, axis in [("j", "y"), ("i", "x")]
    }
    cube = xr.Dataset({"cell": (("j", "i"), CELLS), "crs": ((), 0, mapping)}, coords)
    cube.to_netcdf(tmp_path / "cube.nc")
    for opened in (cube, xs.open_predictors(tmp_path / "cube.nc"), xs.open_predictors(CLEAN, like=cube)):
        assert cells_at(opened, [WEST + 290], [NORTH - 190]) == [[17]]


def test_an_axis_that_was_converted_but_kept_its_units_is_not_converted_again():
    cube = CLEAN.copy(deep=True)
    cube.x.attrs["units"] = cube.y.attrs["units"] = "km"
    assert_on_clean_grid(xs.open_predictors(cube))


@pytest.mark.parametrize("sign", ["transform", "epsg", "bounds"])
def test_coordinates_of_corners(sign):
    corners = CLEAN.drop_vars("spatial_ref").assign_coords(x=CLEAN.x.values - 50, y=CLEAN.y.values + 50)
    if sign == "transform":
        corners = corners.assign_attrs(crs=UTM, transform=CLEAN.rio.transform())
    elif sign == "epsg":
        corners = corners.assign_coords(epsg=32633)
    else:
        for axis, step in [("x", CELL), ("y", -CELL)]:
            corners[f"{axis}_bounds"] = ((axis, "end"), np.add.outer(corners[axis].values, [0, step]))
            corners[axis].attrs["bounds"] = f"{axis}_bounds"
        corners = corners.assign_attrs(crs=UTM)
    assert cells_at(corners.isel(x=slice(1, None)), [WEST + 290], [NORTH - 190]) == [[17]]
    assert_on_clean_grid(xs.open_predictors(xs.open_predictors(corners)))
    assert_on_clean_grid(xs.open_predictors(CLEAN, like=corners))


def test_a_stale_or_malformed_transform_moves_nothing():
    cube = indexed_cube(12, 16).assign_attrs(transform=CLEAN.rio.transform())
    coarse = cube.coarsen(x=2, y=2).mean(keep_attrs=True)
    coarse.spatial_ref.attrs["GeoTransform"] = "1 2 3"
    np.testing.assert_array_equal(xs.open_predictors(coarse).x, coarse.x)


@given(st.sampled_from([-2.0, 177.0]), st.booleans(), st.booleans())
def test_a_region_across_either_seam_in_any_order(west, is_sorted, is_reversed):
    region = indexed_cube(4, 10, west=west, north=10, cell=0.5, crs=4326)
    wrapped = region.assign_coords(x=region.x % 360 if west < 0 else (region.x + 180) % 360 - 180)
    wrapped = wrapped.sortby("x") if is_sorted else wrapped
    wrapped = wrapped.isel(x=slice(None, None, -1)) if is_reversed else wrapped
    xr.testing.assert_equal(xs.open_predictors(wrapped), xs.open_predictors(region))
    assert cells_at(wrapped, (region.x.values + 180) % 360 - 180, [9.9] * 10, 4326) == [[0, n] for n in range(10)]


@pytest.mark.parametrize(
    ("stored", "attrs", "expected"),
    [
        (np.float32([-1, 0, 50, 200]), {"valid_range": np.float32([0, 100])}, [np.nan, 0, 50, np.nan]),
        (np.float32([0.1, 0.7, 0.8]), {"valid_min": 0.1, "valid_max": 0.7}, [0.1, 0.7, np.nan]),
        (
            np.int16([-3000, 500, 10000]),
            {"valid_range": np.int16([-2000, 10000]), "scale_factor": 1e-4},
            [np.nan, 0.05, 1],
        ),
        (
            np.int16([-20000, 0, 100]),
            {"valid_range": [150.0, 350], "scale_factor": 0.01, "add_offset": 300},
            [np.nan, 300, 301],
        ),
        (np.int8([1, -56, -2]), {"valid_range": np.int8([0, -6]), "_Unsigned": "true"}, [1, 200, np.nan]),
        (np.uint8([10, 250, 254]), {"flag_values": np.uint8([253, 254]), "scale_factor": 0.004}, [0.04, 1, np.nan]),
        (
            np.uint8([0, 100, 200]),
            {"flag_values": np.uint8([200]), "valid_range": np.uint8([0, 100])},
            [0, 100, np.nan],
        ),
    ],
)
def test_valid_ranges_and_flags_for_gaps(tmp_path, stored, attrs, expected):
    path = write_netcdf(tmp_path / "a.nc", stored, **attrs)
    for source in (path, xr.load_dataset(path), xr.load_dataset(path, mask_and_scale=False)):
        layer = xs.open_predictors(source).a
        np.testing.assert_allclose(layer[0], expected, rtol=1e-6)
        assert "flag_values" not in layer.attrs


def test_the_valid_range_of_a_derived_layer_is_not_trusted(tmp_path):
    cube = xr.load_dataset(write_netcdf(tmp_path / "a.nc", np.float32([280, 300]), valid_range=np.float32([150, 350])))
    in_celsius = cube.assign(a=(cube.a - 273).assign_attrs(cube.a.attrs))
    assert xs.open_predictors(in_celsius).a[0].values.tolist() == [7, 27]
    with pytest.raises(ValueError, match="outside its valid range, 150 to 350.*out of date"):
        xs.open_predictors(cube.assign(a=(cube.a + 60).assign_attrs(cube.a.attrs))).compute()


def test_the_tags_of_a_converted_raster(tmp_path):
    path = write_tif(tmp_path / "a.tif", np.int16([[-3000, -1, 500, 20000]] * 2))
    with rasterio.open(path, "r+") as raster:
        raster.update_tags(valid_range="-2000, 10000", scale_factor="0.0001")
        raster.update_tags(1, missing_value="{-1}")
    np.testing.assert_allclose(xs.open_predictors(path).a[0], [np.nan, np.nan, 0.05, np.nan])


@pytest.mark.parametrize(("dtype", "count"), [("uint8", 1), ("uint8", 3), ("float32", 1), ("int16", 5)])
def test_an_alpha_band_masks_and_is_no_predictor(tmp_path, dtype, count):
    alpha = np.where(CELLS < 20, 0, 255)
    path = write_tif(tmp_path / "a.tif", np.array([*[CELLS] * count, alpha], dtype))
    with rasterio.open(path, "r+") as raster:
        raster.colorinterp = [*raster.colorinterp[:-1], ColorInterp.alpha]
    np.testing.assert_array_equal(xs.open_predictors(path).to_dataarray(), [np.where(alpha, CELLS, np.nan)] * count)


def test_a_fourth_band_of_bytes_is_data_although_gdal_calls_it_alpha(tmp_path):
    path = write_tif(tmp_path / "a.tif", np.array([CELLS] * 4, "uint8"))
    with rasterio.open(path) as raster:
        assert raster.colorinterp[3] == ColorInterp.alpha
    np.testing.assert_array_equal(xs.open_predictors(path).to_dataarray(), [CELLS] * 4)


def test_ancillary_variables_are_no_predictors(caplog):
    cube = CLEAN.assign(quality=CLEAN.cell * 0, cell_area=CLEAN.cell + 1)
    cube["cell"] = cube.cell.assign_attrs(ancillary_variables="quality", cell_measures="area: cell_area")
    assert list(xs.open_predictors(cube)) == ["cell"]
    assert "'quality', 'cell_area'" in caplog.text
    assert cells_at(cube, [WEST + 290], [NORTH - 190]) == [[17]]


def test_groups_of_a_netcdf_file_and_time_under_another_name(tmp_path):
    days = pd.date_range("2020-01-01", periods=3)
    CLEAN.to_netcdf(tmp_path / "a.nc")
    rain = xr.Dataset({"rain": (("day", "y", "x"), np.ones((3, 12, 15)))}, {"day": days})
    rain.to_netcdf(tmp_path / "a.nc", "a", group="weather")
    cube = xs.open_predictors(tmp_path / "a.nc")
    assert (list(cube), cube.rain.dims) == (["cell", "rain"], ("time", "y", "x"))
    assert cube.indexes["time"].equals(days)


def write_with_legend(path, kind):
    codes = [11, 21, 41]
    write_tif(path, np.resize(np.uint8(codes), (12, 15)))
    side_file = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'.format
    if kind in {"colours", "ramp"}:
        colours = {code: (code, 200, 37 * code % 256) for code in codes}
        with rasterio.open(path, "r+") as raster:
            raster.write_colormap(1, colours if kind == "colours" else {n: (2 * n, 200, 90) for n in range(101)})
    elif kind in {"Esri's names", "Esri's counts"}:
        names = {"COVER": list("abc")} if "names" in kind else {}
        table = pd.DataFrame({"VALUE": codes, "COUNT": 60} | names)
        pyogrio.write_dataframe(table, f"{path}.vat.dbf", driver="ESRI Shapefile")
    elif kind == "categories":
        names = "<CategoryNames><Category>crops</Category><Category>forêt</Category></CategoryNames>"
        path.with_suffix(".tif.aux.xml").write_text(side_file(names), "utf-8")
    else:
        fields = "".join(
            f'<FieldDefn index="{index}"><Name>{name}</Name><Type>{2 * index}</Type><Usage>0</Usage></FieldDefn>'
            for index, name in enumerate(["value", "cover"])
        )
        rows = "".join(f'<Row index="{index}"><F>{code}</F><F>c{code}</F></Row>' for index, code in enumerate(codes))
        table = f"<GDALRasterAttributeTable>{fields}{rows}</GDALRasterAttributeTable>"
        path.with_suffix(".tif.aux.xml").write_text(side_file(table))
    return path


@pytest.mark.parametrize("kind", ["colours", "Esri's names", "categories", "attributes", "ramp", "Esri's counts"])
def test_a_legend_marks_classes_and_a_ramp_does_not(tmp_path, kind):
    path = write_with_legend(tmp_path / "cover.tif", kind)
    finer = on_grid({"a": np.zeros((20, 20))}, cell=50)
    is_ramp = kind in {"ramp", "Esri's counts"}
    with nullcontext() if is_ramp else pytest.warns(xs.XsoilcnnWarning, match="'cover' has a legend"):
        cover = xs.open_predictors(tmp_path, like=finer).cover
    assert np.isin(cover, [11, 21, 41]).all() != is_ramp
    assert "predictor_type" not in xs.open_predictors(path, continuous="cover").cover.attrs


def test_classes_stay_classes_through_an_export(tmp_path, cube):
    cube.dsm.to_cog(tmp_path)
    assert xs.open_predictors(tmp_path).geology.predictor_type == "categorical"


def test_a_folder_gives_rasters_of_any_format_and_names_the_rest(caplog, tmp_path):
    drivers = {"a.rst": "RST", "b.grd": "RRASTER", "c.flt": "EHdr", "d.dat": "ENVI", "e": "ENVI", "f.txt": "AAIGrid"}
    for name, driver in (drivers | {"g.gpkg": "GPKG", "h.sdat": "SAGA", "i.ers": "ERS"}).items():
        write_as(tmp_path / name, driver)
    tiff = write_tif(tmp_path / "j.tif", CELLS)
    (tmp_path / "k.tif.gz").write_bytes(gzip.compress(tiff.read_bytes()))
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.write(tiff, "j.tif")
    (tmp_path / "raw").mkdir()
    (tmp_path / "README.rst").write_text("Rasters")
    (tmp_path / "c.txt").write_text("Notes on c")
    gpd.GeoDataFrame(points_at([WEST], [NORTH])).to_file(tmp_path / "profiles.gpkg")
    Figure().savefig(tmp_path / "preview.png", dpi=10)
    cube = xs.open_predictors(tmp_path)
    assert list(cube) == list("abcdefghijk")
    np.testing.assert_array_equal(cube.to_dataarray(), [CELLS] * 11)
    assert "predictors: 'README.rst', 'c.txt', 'download.zip', 'preview.png', 'profiles.gpkg', 'raw/'." in caplog.text
    tiff.unlink()
    with pytest.raises(ValueError, match="download.zip holds the rasters 'j.tif'"):
        xs.open_predictors(tmp_path)
    np.testing.assert_array_equal(xs.open_predictors(tmp_path / "download.zip").j, CELLS)


def test_several_rasters_in_one_file(tmp_path):
    write_as(tmp_path / "a.gpkg", "GPKG", RASTER_TABLE="DEM")
    write_as(tmp_path / "a.gpkg", "GPKG", -CELLS, RASTER_TABLE="TWI", APPEND_SUBDATASET="YES")
    write_tif(tmp_path / "b.tif", CELLS)
    write_tif(tmp_path / "b.tif", 2 * CELLS, APPEND_SUBDATASET="YES")
    cube = xs.open_predictors(tmp_path)
    assert {name: layer[0, 1].item() for name, layer in cube.compute().items()} == {
        "DEM": 1,
        "TWI": -1,
        "b": 1,
        "b_page2": 2,
    }


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_raster_is_placed_by_its_side_files_or_says_what_it_lacks(tmp_path):
    plain = write_tif(tmp_path / "plain.tif", CELLS, crs=None, transform=None)
    plain.with_suffix(".prj").write_text(CRS(UTM).to_wkt("WKT1_ESRI"))
    with pytest.raises(ValueError, match="plain.tif is not georeferenced.*world file"):
        xs.open_predictors(plain)
    plain.with_suffix(".tfw").write_text(f"100\n0\n0\n-100\n{WEST + 50}\n{NORTH - 50}\n")
    assert cells_at(xs.open_predictors(plain), [WEST + 290], [NORTH - 190]) == [[17]]
    control = [GroundControlPoint(row, column, WEST + column, NORTH - row) for row, column in [(0, 0), (0, 9), (9, 0)]]
    with pytest.raises(ValueError, match="control points.*gdalwarp"):
        xs.open_predictors(write_tif(tmp_path / "scan.tif", CELLS, transform=None, gcps=control))


@pytest.mark.parametrize("chunks", [5, -1])
def test_earth_engines_tiles_are_joined_image_by_image(caplog, tmp_path, chunks):
    for row, column in [(0, 0), (0, 8), (8, 0), (8, 8)]:
        place = {"west": WEST + CELL * column, "north": NORTH - CELL * row}
        piece = CELLS[row : row + 8, column : column + 8].astype("int16")
        write_tif(tmp_path / f"s2-{row:010}-{column:010}.tif", [piece, -piece], names=["red", "nir"], **place)
        if (row, column) != (0, 0):
            write_tif(tmp_path / f"dem{row:010}-{column:010}.tif", piece, **place)
    with pytest.warns(xs.XsoilcnnWarning, match="The tiles of 'dem' cover 64%"):
        cube = xs.open_predictors(tmp_path, chunks=chunks)
    assert_on_clean_grid(cube)
    gappy = CELLS.copy()
    gappy[:8, :8] = np.nan
    np.testing.assert_array_equal(cube[["dem", "red", "nir"]].to_dataarray(), [gappy, CELLS, -CELLS])


def test_other_tiles_are_called_tiles(tmp_path):
    write_tif(tmp_path / "n45e010.tif", CELLS)
    write_tif(tmp_path / "n45e011.tif", CELLS, west=WEST + 14 * CELL)
    with pytest.raises(ValueError, match="look like tiles of one image.*gdalbuildvrt"):
        xs.open_predictors(tmp_path)


def test_bands_without_useful_names_take_their_files(tmp_path):
    files = {
        "a": ["b1", "b2"],
        "b": ["b1", "b2"],
        "c": ["Layer"] * 2,
        "spring": ["red", "nir"],
        "winter": ["red", "nir"],
    }
    for stem, names in files.items():
        write_tif(tmp_path / f"{stem}.tif", [CELLS, CELLS], names=names)
    for stem in ("dem", "rain"):
        write_as(tmp_path / f"{stem}.nc", "netCDF")
    expected = "a_b1 a_b2 b_b1 b_b2 c_1 c_2 dem rain spring_red spring_nir winter_red winter_nir"
    assert list(xs.open_predictors(tmp_path)) == expected.split()


@pytest.mark.filterwarnings("ignore:(Scales|Offsets) differ across bands")
@pytest.mark.parametrize("names", [None, ["dem", "slope", "twi"]])
def test_a_band_dimension_gives_what_its_file_does(tmp_path, names):
    path = write_tif(tmp_path / "t.tif", np.int16([CELLS, -CELLS, CELLS]), names=names, scales=(1, 0.5, 2), nodata=7)
    expected = xs.open_predictors(path).compute()
    with rioxarray.open_rasterio(path) as raw, rioxarray.open_rasterio(path, masked=True) as masked:
        for bands in (raw, masked):
            xr.testing.assert_equal(xs.open_predictors(bands), expected)
        xr.testing.assert_equal(xs.open_predictors(raw.sel(band=[3, 2])), expected[list(expected)[:0:-1]])


def test_a_stack_with_labelled_bands_and_dates(tmp_path):
    coords = {"time": pd.date_range("2020-01-01", periods=2), "band": ["red", "nir"], "title": ("band", ["R", "N"])}
    coords |= {"x": CLEAN.x.values - 50, "y": CLEAN.y.values + 50, "epsg": 32633}
    attrs = {"spec": object(), "crs": UTM, "transform": Affine(CELL, 0, WEST, 0, -CELL, NORTH)}
    stack = xr.DataArray([[CELLS, -CELLS]] * 2, coords, ("time", "band", "y", "x"), "stackstac-1f", attrs)
    cube = xs.open_predictors(stack).dsm.convert(tmp_path)
    assert_on_clean_grid(cube)
    np.testing.assert_array_equal(cube.nir, [-CELLS] * 2)
    assert list(xs.open_predictors(stack.sel(band=["nir"]))) == ["nir"]


def test_files_that_are_only_named_like_tiles_are_not_joined(tmp_path):
    for year in (2019, 2020):
        write_tif(tmp_path / f"rain_{year}010100-{year}123123.tif", CELLS + year)
        (tmp_path / str(year)).mkdir()
        for column in (0, 8):
            piece = CELLS[:, column : column + 8]
            write_tif(tmp_path / f"{year}/s2-{0:010}-{column:010}.tif", piece + year, west=WEST + CELL * column)
    assert [layer[0, 0] for layer in xs.open_predictors(tmp_path).compute().values()] == [2019, 2020]
    with pytest.raises(ValueError, match="Duplicate layer name 's2'"):
        xs.open_predictors([tmp_path / "2019", tmp_path / "2020"])


def test_a_saved_layer_with_the_range_of_its_source_is_refused_until_that_is_settled(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", np.arange(0, 1200, 12, "float32"), valid_range="0-1e2")
    with pytest.raises(ValueError, match=r"valid range, 0 to 100.*nodata=\{'a': False\}"):
        xs.open_predictors(path).compute()
    assert xs.open_predictors(path, nodata=False).a.notnull().all()


def test_packed_axes_and_multiples_of_a_unit(tmp_path):
    cube = CLEAN.assign_coords(x=CLEAN.x.values / 100, y=CLEAN.y.values / 100)
    cube.x.attrs["units"] = "100 m"
    cube.y.attrs["units"] = "100meters"
    packed = {axis: {"dtype": "int32", "scale_factor": 0.5, "_FillValue": -1} for axis in "xy"}
    cube.to_netcdf(tmp_path / "a.nc", encoding=packed)
    assert_on_clean_grid(xs.open_predictors(tmp_path / "a.nc"))


def test_backups_and_sparse_fourth_bands(tmp_path):
    river = np.zeros((200, 200))
    river[0, :5] = 40
    noise = np.random.default_rng(0).integers(1, 200, (3, 200, 200))
    path = write_tif(tmp_path / "a.tif", np.uint8([*noise, river]))
    for name in ("a.tif.bak", "a.tif~"):
        (tmp_path / name).write_bytes(path.read_bytes())
    np.testing.assert_array_equal(xs.open_predictors(tmp_path).to_dataarray(), [*noise, river])


def test_the_bad_bands_of_an_envi_file_are_no_predictors(tmp_path, caplog):
    write_as(tmp_path / "scan.img", "ENVI", np.stack([CELLS, 0 * CELLS, CELLS + 1]))
    header = tmp_path / "scan.hdr"
    plain = header.read_text()
    header.write_text(plain + "bbl = {1, 0, 1}\n")
    np.testing.assert_array_equal(xs.open_predictors(tmp_path).to_dataarray(), [CELLS, CELLS + 1])
    assert "marks the bands 2 as bad" in caplog.text
    header.write_text(plain + "bbl = {0, 0, 0}\n")
    with pytest.raises(ValueError, match="every band as bad"):
        xs.open_predictors(tmp_path)


def test_a_saga_header_gives_a_scale_and_a_range_of_nodata(tmp_path):
    write_as(tmp_path / "ph.sdat", "SAGA", CELLS.astype("int16"))
    header = tmp_path / "ph.sgrd"
    kept = [line for line in header.read_text().splitlines() if not line.startswith(("Z_", "NODATA"))]
    header.write_text("\n".join([*kept, "Z_FACTOR\t= 0.1", "Z_OFFSET\t= 3.0", "NODATA_VALUE\t= -5.0;20.0"]))
    expected = np.where(CELLS > 20, CELLS / 10 + 3, np.nan)
    np.testing.assert_allclose(xs.open_predictors(tmp_path).ph, expected, rtol=1e-6)
