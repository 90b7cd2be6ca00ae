"""Point files as they come give the clean table's result, or a message that names the cause."""

import csv
import zipfile

import fsspec
import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import xsoilcnn as xs
from tests.helpers import NORTH, UTM, WEST, indexed_cube, make_cube, make_points, on_grid
from xsoilcnn.cube.layers import Layers
from xsoilcnn.geo.extent import resolve_extent
from xsoilcnn.geo.regions import Regions
from xsoilcnn.tables.files import read_table

CUBE = make_cube()
PLACED = make_points(CUBE, 30).round({"soc": 2}).assign(site=[f"{n:03}" for n in range(30)], rock=["löss", "marl"] * 15)
CLEAN = pd.DataFrame(PLACED.drop(columns="geometry")).assign(x=PLACED.geometry.x + 0.5, y=PLACED.geometry.y + 0.5)
TEXT = CLEAN.to_csv(index=False)
HEADER, *ROWS = TEXT.splitlines()
SHOUTED = CLEAN.rename(columns={"soc": "SOC ", "site": " Site"})


def prepared(points, target="soc", **options):
    return CUBE.dsm.prepare(points, target, **{"windows": 1, "crs": UTM, "profile": "site"} | options).compute()


def written(folder, content, name="points.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def lines(*rows):
    return "\n".join(rows) + "\n"


LAYOUTS = {
    "clean": TEXT,
    "semicolons and decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "spaces": CLEAN.to_csv(index=False, sep=" "),
    "mark and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "header case": SHOUTED.to_csv(index=False),
    "title": lines("Survey of 2020, north", "Lab:,Ås", "") + TEXT,
    "padded title": lines("Survey,,,,", ",,,,") + TEXT,
    "empty rows": lines(HEADER, "", *ROWS[:5], ",,,,", "  ", *ROWS[5:], ",,,,"),
    "note below": lines(HEADER, *ROWS, "", "Source: the survey"),
    "trailing separators": lines(HEADER, *(row + "," for row in ROWS)),
    "spaces after separators": TEXT.replace(",", ", "),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_csv_gives_the_clean_result(tmp_path, layout):
    xr.testing.assert_identical(prepared(written(tmp_path, LAYOUTS[layout])), prepared(CLEAN))


@given(
    st.lists(st.tuples(st.integers(-(10**7), 10**7), st.floats(-1e9, 1e9) | st.none()), min_size=1, max_size=12),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from(["", "Soils\n", "Soils, north; 2020\n\n", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_numbers_survive_any_layout(tmp_path, rows, separator, mark, title, ending, quoting):
    table = pd.DataFrame(rows, columns=["count", "value"]).astype({"value": float})
    table = table.assign(depth=0.5, name="a, b; c", code=[f"0{n}" for n in table.index])
    text = table.to_csv(index=False, sep=separator, decimal=mark, quoting=quoting).replace("\n", ending)
    pd.testing.assert_frame_equal(read_table(written(tmp_path, title + text)), table, check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode() + bytes(9), "zero bytes.*CSV UTF-8"),
        ("", "it is empty"),
        (lines(HEADER), "no rows under its header"),
        (lines(*ROWS), "row 1 holds numbers, and no row above it names"),
        (lines(HEADER, "%,,,m,m", *ROWS), "row 2 holds '%' under 'soc'.*units"),
        (lines(HEADER, *ROWS, "Total,,,5,5", "", "By the lab"), "last row, 32, starts with 'Total'"),
        (lines(HEADER, *ROWS, f"{CLEAN.soc.sum()},,,{CLEAN.x.sum()},"), "last row, 32,.*a total"),
        (lines(HEADER, ROWS[0].replace(".", ",", 1), *ROWS[1:]), "row 2 has more cells.*decimal comma"),
        (lines("Title", HEADER, *ROWS * 10, "1,5,a,b,3,4"), "row 303 has more cells"),
        (lines(HEADER, *ROWS, '"1,a,b,3,4'), "quotation mark"),
        (lines("Title", "", HEADER, "", "<0.5,a,b,3,4", *ROWS), r"'<0\.5' in row 5 of the file.*detection limit"),
        (lines(HEADER, "-9999,a,b,3,4", *ROWS), "-9999 in 1 rows, from row 2 of the file.*not measured"),
        (
            lines(HEADER, "-9999,a,b,3,4", "-8888,a,b,3,4", *ROWS),
            "-9999 and -8888 in 2 rows.*target_nodata=\\[-9999, -8888\\]",
        ),
        (lines(HEADER, "-999.9,a,b,3,4", *ROWS), "-999.9 in 1 rows"),
        (lines(HEADER, *ROWS, "9999,a,b,3,4"), "9999 in 1 rows, from row 32.*keep it with target_nodata=False"),
        (lines(HEADER, "12²,a,b,3,4", *ROWS), "'12²' in row 2"),
        (lines(HEADER, '1,a,",3,4', *ROWS[:9], '2,b,",3,4', *ROWS[9:]), "quotation mark in row 2 .*rows below"),
        (lines(HEADER, *ROWS, '1,a,",3,4', '2,b,",3,4'), "quotation mark in row 32 .*rows below"),
        ("site x y soc ph\na 1 2 3.5 6\nb 1 2     6 \n", "row 3 has fewer cells"),
        ("site;x;y;soc\na;1.5;2;302\nb;1;2;1.234\n", "'1.234' in row 3.*decimals or thousands"),
        (lines(HEADER, "1,a,b,15°30'2\"E,4", *ROWS), "15°30.*in row 2 of the file.*decimal degrees"),
        (lines(HEADER, '1,a,b,"500,100.5",4', *ROWS), "'500,100.5' in row 2.*without thousands separators"),
        ("site;x;y;soc\na;1;2;1,5\nb;1;2;1.234\n", "'1.234' in row 3.*decimals or thousands"),
        ("site;x;y;soc\na;1,5;2;98\nb;1;2;1.234\n", "'soc' holds '1.234' in row 3.*decimal commas"),
        ("site;x;y;soc\na;1;2;98\nb;1;2;1.234\n", "'soc' holds '1.234' in row 3.*decimal commas"),
        ("site;x;y;soc\na;1,5;2;980\nb;1;2;1.234\n", "'soc' is not numeric.*'1.234' in row 3.*decimals or thousands"),
        ("site;x;y;soc\na;1;2;980\nb;1;2;1.234\n", "'soc' is not numeric.*'1.234' in row 3.*decimals or thousands"),
        ('site,x,y,soc\na,1.5,2,980\nb,1,2,"1,234"\n', "'1,234' in row 3.*decimals or thousands"),
        ("site,x,y,Soc,SOC\na,1,2,3,4\n", "'soc' could mean any of the columns 'Soc', 'SOC'"),
        ("site,x,y,soc,soc\na,1,2,3,4\n", "Duplicate column 'soc'"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_ambiguous_csv_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        prepared(written(tmp_path, content))


def test_a_remark_may_hold_several_lines_and_a_value_may_look_like_a_code(tmp_path):
    table = CLEAN.assign(soc=[999, 600, *CLEAN.soc[2:]], remark="wet, stony\nno roots")
    np.testing.assert_array_equal(prepared(written(tmp_path, table.to_csv(index=False))).soc, table.soc)


def test_stored_numbers_are_sure_beside_blank_words_and_decimal_commas(tmp_path):
    pd.DataFrame({"bd": [1.234, 1.345, "NA"], "depth": ["1,2", "3", "4"]}).to_excel(tmp_path / "a.xlsx", index=False)
    np.testing.assert_array_equal(read_table(tmp_path / "a.xlsx").bd, [1.234, 1.345, np.nan])


def test_an_exact_name_wins_with_a_warning():
    with pytest.warns(xs.XsoilcnnWarning, match="'soc', 'SOC' are named alike"):
        np.testing.assert_array_equal(prepared(CLEAN.assign(SOC=1)).soc, CLEAN.soc)


@pytest.mark.parametrize("names", [("POINT_X", "POINT_Y"), ("Easting (m)", "Northing (m)"), ("x_coord", "y_coord")])
def test_usual_names_for_coordinates(names):
    samples = prepared(CLEAN.rename(columns=dict(zip("xy", names, strict=True))))
    np.testing.assert_array_equal([samples.x, samples.y], CLEAN[["x", "y"]].T)


def test_na_is_a_label_among_text_unless_the_file_quotes_its_text(tmp_path):
    with pytest.warns(xs.XsoilcnnWarning, match="counts as a label") as caught:
        table = read_table(written(tmp_path, "country,erosion,soc\nNA,None,NA\nZA,Slight,2\n,,3\n"))
    assert table.astype(object).where(table.notna(), "?").to_numpy().tolist() == [
        ["NA", "None", "?"],
        ["ZA", "Slight", 2],
        ["?", "?", 3],
    ]
    assert "'country' holds 'NA' in 1 rows, from row 2" in str(caught[0].message)
    assert read_table(written(tmp_path, '"rock","soc"\nNA,1\n"marl",2\n')).rock.isna().tolist() == [True, False]


def test_workbooks(tmp_path):
    path = tmp_path / "points.xlsx"
    mixed = SHOUTED.assign(x=[str(x).replace(".", ",") if n % 2 else x for n, x in enumerate(CLEAN.x)])
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Sampled in May", "by the survey"]}).to_excel(book, sheet_name="notes", index=False)
        mixed.to_excel(book, sheet_name="topsoil", index=False, startrow=3, startcol=1)
        book.sheets["topsoil"]["A1"] = "Survey of 2020"
    xr.testing.assert_identical(prepared(path), prepared(CLEAN))
    with pd.ExcelWriter(path, mode="a") as book:
        CLEAN.assign(soc=["<1", *CLEAN.soc[1:]]).to_excel(book, sheet_name="subsoil", index=False, startrow=2)
    with pytest.raises(ValueError, match="several sheets hold rows: 'topsoil', 'subsoil'.*points.xlsx#topsoil"):
        prepared(path)
    xr.testing.assert_identical(prepared(f"{path}#topsoil"), prepared(CLEAN))
    with pytest.raises(ValueError, match="'<1' in row 4 of the file"):
        prepared(f"{path}#subsoil")


def test_layers_of_a_geopackage(tmp_path):
    PLACED[:0].to_file(path := tmp_path / "points.gpkg", layer="empty")
    PLACED.rename(columns={"soc": "SOC"}).to_file(path, layer="topsoil")
    xr.testing.assert_identical(prepared(path), prepared(PLACED))
    PLACED[:9].to_file(path, layer="subsoil")
    with pytest.raises(ValueError, match="several layers hold rows.*points.gpkg#"):
        prepared(path)
    xr.testing.assert_identical(prepared(f"{path}#subsoil"), prepared(PLACED[:9]))
    with pytest.raises(ValueError, match="no layer 'deep'"):
        prepared(f"{path}#deep")


def test_shapefiles(tmp_path):
    PLACED.assign(organic_ca=1.0).to_file(path := tmp_path / "points.shp")
    expected = prepared(PLACED.assign(organic_ca=1.0))
    with zipfile.ZipFile(tmp_path / "survey.zip", "w") as archive:
        for member in tmp_path.glob("points.*"):
            archive.write(member, f"folder/{member.name}")
    xr.testing.assert_identical(prepared(tmp_path / "survey.zip", crs=None), expected)
    with pytest.raises(ValueError, match="cuts names to 10 characters, so it may be 'organic_ca'"):
        prepared(path, "organic_carbon")
    path.with_suffix(".prj").unlink()
    xr.testing.assert_identical(prepared(path), expected)
    with pytest.raises(ValueError, match=r"no CRS.*\.prj.*crs="):
        prepared(path, crs=None)
    path.with_suffix(".dbf").unlink()
    with pytest.raises(ValueError, match="points.dbf, which is missing"):
        prepared(path)


def test_geoparquet_geojson_and_urls(tmp_path):
    PLACED.rename_geometry("shape").to_parquet(tmp_path / "points.parquet")
    xr.testing.assert_identical(prepared(tmp_path / "points.parquet", crs=None), prepared(PLACED))
    unlabelled = written(tmp_path, PLACED.set_crs(None, allow_override=True).to_json(drop_id=True), "points.geojson")
    xr.testing.assert_identical(prepared(unlabelled), prepared(PLACED))
    fsspec.filesystem("memory").pipe_file("/survey/points.csv", TEXT.encode())
    xr.testing.assert_identical(prepared("memory://survey/points.csv"), prepared(CLEAN))
    with pytest.raises(FileNotFoundError, match="No file of points at memory://survey/other.csv"):
        prepared("memory://survey/other.csv")


def untidy(folder, table):
    text = table.rename(columns=lambda name: f" {name.upper()}").to_csv(index=False, sep=";", decimal=",")
    return written(folder, lines("Survey", "") + text)


def test_tables_horizons_and_sites_share_the_reader(tmp_path):
    table = CLEAN.assign(rain=np.arange(30) / 4)
    options = {"crs": UTM, "categorical": "rock", "profile": "site", "x": "x", "y": "y"}
    both = (xs.from_table(own, "soc", ["rain", "rock"], **options) for own in (untidy(tmp_path, table), table))
    xr.testing.assert_identical(*both)

    pit = pd.DataFrame({"id": ["01", "01", "1"], "from": [0, 20, 0], "to": [20, 50, 30], "soc": [3.5, 1.25, 2]})
    options = {"profile": "id", "top": "from", "bottom": "to", "values": "soc"}
    pd.testing.assert_frame_equal(*(xs.harmonize_depths(own, **options) for own in (untidy(tmp_path, pit), pit)))

    sites = CLEAN[["site", "x", "y", "soc"]]
    ours, clean = (xs.soil_zones(own, id="site", n_components=2) for own in (untidy(tmp_path, sites), sites))
    pd.testing.assert_frame_equal(ours.classification, clean.classification)
    assert ours.classification.attrs == {}


def test_regions_and_extents_share_the_reader(tmp_path):
    grid, box = Layers(CUBE).grid, shapely.box(WEST, NORTH - 500, WEST + 700, NORTH)
    gpd.GeoDataFrame({"NAME": ["farm"]}, geometry=[box], crs=UTM).to_parquet(path := tmp_path / "farm.parquet")
    assert resolve_extent(grid, path)[0] == (0, 0, 5, 7)
    assert Regions.from_polygons(grid, path, "name").labels.tolist() == ["farm"]


@pytest.mark.parametrize(
    "dates", [["13.02.2024", "01.03.2024"], ["2/13/2024", "3/1/2024"], ["13 Feb 2024", "1 Mar 2024"]]
)
def test_dates_with_one_reading(dates):
    days = pd.date_range("2024-01-01", "2024-03-31")
    cube = CUBE.assign(day=xr.DataArray(np.arange(len(days), dtype="float32"), {"time": days}))
    samples = cube.dsm.prepare(PLACED[:2].assign(Day=dates), "soc", windows=1, time="day")
    assert samples.time_step.values.tolist() == [43, 60]
    with pytest.raises(ValueError, match="'01/02/2024' in row 0.*ambiguous"):
        cube.dsm.prepare(PLACED[:2].assign(date="01/02/2024"), "soc", windows=1)


def in_degrees(lon, lat):
    return pd.DataFrame({"lon": lon, "lat": lat, "soc": 1.0, "rain": np.arange(len(lon))})


def test_swapped_points_of_which_some_land_on_the_grid():
    cube = indexed_cube(10, 20, west=10, north=20, cell=1, crs=4326)
    lon, lat = np.linspace(10.5, 29.5, 20), np.full(20, 15.5)
    with pytest.raises(ValueError, match="10 of 20 points.*20 would.*latitude look swapped.*x='lat', y='lon'"):
        cube.dsm.prepare(in_degrees(lat, lon), "soc", windows=1, crs=4326)
    with pytest.raises(ValueError, match="look swapped in the geometry"):
        cube.dsm.prepare(
            gpd.GeoDataFrame({"soc": lon}, geometry=gpd.points_from_xy(lat, lon, crs=4326)), "soc", windows=1
        )
    with pytest.warns(xs.XsoilcnnWarning, match="look swapped, unless the columns are mislabelled"):
        mended = cube.dsm.prepare(in_degrees(lat, lon), "soc", windows=1, crs=4326, x="lat", y="lon")
    assert mended.grid_column.values.tolist() == list(range(20))
    lon[-1], lat[-1] = lat[-1], lon[-1]
    with pytest.warns(xs.XsoilcnnWarning, match="such as row 19, would be on it with x and y exchanged"):
        assert cube.dsm.prepare(in_degrees(lon, lat), "soc", windows=1, crs=4326).sizes["sample"] == 19


def test_swapped_points_on_a_world_grid_fall_in_the_sea():
    land = np.full((18, 36), np.nan, "float32")
    land[3:6, 18:21] = 1
    world = on_grid({"land": land}, west=-180, north=90, cell=10, crs=4326)
    lon, lat = np.linspace(1, 29, 12), np.linspace(31, 59, 12)
    with pytest.raises(ValueError, match="0 of 12 points lie on cells with data, and 12 would.*look swapped"):
        world.dsm.prepare(in_degrees(lat, lon), "soc", windows=1, crs=4326)
    lon[:6] = -40
    assert world.dsm.prepare(in_degrees(lon, lat), "soc", windows=1, crs=4326).sizes["sample"] == 6


def test_swapped_points_without_a_grid():
    with pytest.raises(ValueError, match=r"\(-30, 140\) in row 1.*look swapped"):
        xs.from_table(in_degrees([-31, -30], [80, 140]), "soc", "rain", crs=4326)
    with pytest.raises(ValueError, match="not degrees"):
        xs.from_table(CLEAN.assign(rain=1), "soc", "rain", crs=4326)
    swapped = CLEAN.assign(x=CLEAN.y, y=CLEAN.x, rain=1)
    xs.from_table(CLEAN.assign(rain=1), "soc", "rain", crs=UTM)
    with pytest.warns(xs.XsoilcnnWarning, match="Easting and northing look swapped"):
        xs.from_table(swapped, "soc", "rain", crs=UTM)
    with pytest.warns(xs.XsoilcnnWarning, match="0 of 30 points lie in the samples' surroundings"):
        xs.KNNDM(swapped, k=2, test_frac=0).plan(prepared(CLEAN))


def test_groups_and_zoned_variables_match_in_any_case(tmp_path):
    table = CLEAN.assign(land_use=np.arange(30) % 3)
    path, design = untidy(tmp_path, table), xs.RegionCV("land_use", k=3, test_frac=0)
    ours, clean = ([list(held) for _, held in design.plan(prepared(own)).split()] for own in (path, table))
    assert ours == clean
    ours, clean = (xs.soil_zones(own, variables="soc", log="soc", n_components=2) for own in (path, table))
    pd.testing.assert_frame_equal(ours.profiles, clean.profiles)
    assert clean.predict(path).zone.equals(clean.classification.zone)
