"""Tables in any encoding, container or notation give the clean table's result, and stay within their limits."""

import bz2
import gzip
import re
import zipfile
from contextlib import nullcontext

import numpy as np
import openpyxl
import pandas as pd
import pytest
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import xsoilcnn as xs
from tests.helpers import UTM
from tests.tables.test_point_files import CLEAN, CUBE, PLACED, TEXT, prepared, written
from xsoilcnn.tables import archives
from xsoilcnn.tables.files import read_table


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *((encoding, "forêt, Łódź, лес, é") for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("utf-8", "é"),
        ("cp1252", "forêt"),
        ("cp1252", "Lößlehm “feucht” – 52°, µg/g"),
        ("cp1252", "São João, montaña, Tromsø"),
        ("cp1251", "чернозём обыкновенный, серая лесная почва"),
    ],
)
def test_encodings(tmp_path, encoding, words):
    table = CLEAN.assign(rock=words)
    path = written(tmp_path, table.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").encode(encoding))
    with pytest.warns(xs.XsoilcnnWarning, match=f"Read as {encoding}") if encoding.startswith("cp") else nullcontext():
        xr.testing.assert_identical(prepared(path), prepared(table))


@given(st.text(st.characters(min_codepoint=0xA1, max_codepoint=0x4FF, categories=["L", "S"]), min_size=1, max_size=3))
def test_utf8_is_never_taken_for_another_encoding(tmp_path, word):
    assert set(read_table(written(tmp_path, "n,word\n" + f"1,{word}\n" * 9)).word) == {word}


def test_a_spreadsheets_spaces_and_errors(tmp_path):
    table = CLEAN.assign(rock="sandy loam", soc=[np.nan, *CLEAN.soc[1:]])
    text = table.to_csv(index=False, na_rep="#DIV/0!").replace(" ", "\xa0", 5)
    xr.testing.assert_identical(prepared(written(tmp_path, text)), prepared(table))


def zipped(path, **members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_other_suffixes_and_containers(tmp_path):
    CLEAN.to_excel(book := tmp_path / "book.xlsx", index=False)
    files = dict.fromkeys(("a.tab", "a.dat", "a.xls", "a.out", "no-suffix"), TEXT)
    files |= {"a.csv.gz": gzip.compress(TEXT.encode()), "a.txt.bz2": bz2.compress(TEXT.encode())}
    paths = [written(tmp_path, content, name) for name, content in (files | {"book.csv": book.read_bytes()}).items()]
    paths.append(zipped(tmp_path / "a.zip", **{"survey/a.csv": TEXT, "README.txt": "Notes", "__MACOSX/._a.csv": "x"}))
    paths.append(f"{zipped(tmp_path / 'b.zip', **{'a.xlsx': book.read_bytes()})}#Sheet1")
    paths.append(f"{zipped(tmp_path / 'c.zip', **{'a.csv': TEXT, 'b.csv': 'x,y'})}#a.csv")
    for path in paths:
        xr.testing.assert_identical(prepared(path), prepared(CLEAN))
    with pytest.raises(ValueError, match="several files hold rows: 'a.csv', 'b.csv'.*c.zip#a.csv"):
        prepared(tmp_path / "c.zip")
    with pytest.raises(ValueError, match="HTML or XML text.*save it as .xlsx"):
        prepared(written(tmp_path, CLEAN.to_html(), "web.xls"))


def test_vector_files_in_containers(tmp_path):
    PLACED.to_file(package := tmp_path / "a.gpkg")
    PLACED.to_file(tmp_path / "mapinfo.tab", driver="MapInfo File")
    xr.testing.assert_identical(
        prepared(zipped(tmp_path / "a.zip", **{"gis/a.gpkg": package.read_bytes()})), prepared(PLACED)
    )
    np.testing.assert_allclose(prepared(tmp_path / "mapinfo.tab", crs=None).x, PLACED.geometry.x, atol=0.1)
    marks = "<Placemark><ExtendedData><Data name='soc'><value>2.5</value></Data></ExtendedData>{}</Placemark>"
    mark = marks.format("<Point><coordinates>15.01,45.14</coordinates></Point>")
    folders = f"<Folder><name>pits</name>{mark * 2}</Folder><Folder><name>augers</name>{mark}</Folder>"
    kmz = zipped(tmp_path / "a.kmz", **{"doc.kml": f"<kml><Document>{folders}</Document></kml>"})
    assert CUBE.dsm.prepare(f"{kmz}#pits", "soc", windows=1).soc.values.tolist() == [2.5, 2.5]


@pytest.mark.parametrize(
    ("spell", "crs"),
    [
        (shapely.to_wkt, UTM),
        (shapely.to_geojson, UTM),
        (lambda shapes: ["SRID=32633;" + text.lower() for text in shapely.to_wkt(shapes)], None),
        (lambda shapes: shapely.to_wkb(shapely.set_srid(shapes, 32633), hex=True, include_srid=True), None),
    ],
)
def test_places_as_text_in_one_column(tmp_path, spell, crs):
    table = CLEAN.drop(columns=["x", "y"]).assign(the_geom=spell(shapely.points(CLEAN.x, CLEAN.y)))
    samples = prepared(written(tmp_path, table.to_csv(index=False)), crs=crs)
    xr.testing.assert_equal(samples, prepared(CLEAN).drop_vars(["x_column", "y_column"]))


def places(table):
    samples = xs.from_table(table, "soc", "rain", crs=4326)
    return np.column_stack([samples.x, samples.y])


SECONDS = st.tuples(st.integers(-179 * 3600, 179 * 3600), st.integers(-89 * 3600, 89 * 3600))
NOTATIONS = [
    lambda sign, letter, d, m, s: {"": f"{d}°{m}'{s}\"{letter}"},
    lambda sign, letter, d, m, s: {"": f"{letter} {d}° {m + s / 60:.8f}′".replace(".", ",")},  # noqa: RUF001
    lambda sign, letter, d, m, s: {"": f"{sign}{d}:{m:02}:{s:02}"},
    lambda sign, letter, d, m, s: {"": f"{d + m / 60 + s / 3600:.9f}{letter}"},
    lambda sign, letter, d, m, s: {"": f"{d + m / 60 + s / 3600:.9f}", "_dir": letter},
    lambda sign, letter, d, m, s: {"_deg": d, "_min": m, "_sec": s, "_hemisphere": letter},
    lambda sign, letter, d, m, s: {"_d": d, "_m": m, "_s": s, "_h": letter},
    lambda sign, letter, d, m, s: {" (grados)": d, " (minutos)": f"{m + s / 60:.8f}", " (hemisferio)": letter},
]


@pytest.mark.parametrize("notation", NOTATIONS)
@given(st.lists(SECONDS, min_size=1, max_size=4))
def test_degrees_and_minutes(tmp_path, notation, points):
    def cells(axis, seconds, letters):
        parts = notation(
            "-" * (seconds < 0), letters[seconds < 0], abs(seconds) // 3600, *divmod(abs(seconds) % 3600, 60)
        )
        return {axis + suffix: cell for suffix, cell in parts.items()}

    table = pd.DataFrame([cells("lon", x, "EW") | cells("lat", y, "NS") | {"soc": 1.5, "rain": 2} for x, y in points])
    np.testing.assert_allclose(places(written(tmp_path, table.to_csv(index=False))), np.divide(points, 3600), atol=1e-8)


def test_angles_that_are_ambiguous_or_only_look_like_minutes(tmp_path):
    text = "lon_deg,lon_min,lat_deg,lat_min,soc,rain\n-1,30,51,0,1,1\n-0,30,51,30,1,1\n"
    assert places(written(tmp_path, text)).tolist() == [[-1.5, 51], [-0.5, 51.5]]
    with pytest.raises(ValueError, match="drops the sign of -0"):
        places(written(tmp_path, text.replace("-0", "0")))
    with pytest.raises(ValueError, match="whole degrees.*may be minutes"):
        places(written(tmp_path, text.replace("lon_min", "a").replace("lat_min", "b")))
    with pytest.raises(ValueError, match="hemisphere 'N'.*swapped"):
        places(pd.DataFrame({"lon": ["5°N"], "lat": ["6°E"], "soc": 1, "rain": 1}))
    box = pd.DataFrame({"lon": [5], "lat": 50, "lat_min": 49, "lat_max": 51, "soc": 1, "rain": 1})
    assert places(box).tolist() == [[5, 50]]


def test_zones_read_places_as_points_do_and_do_not_cluster_them():
    minutes = np.arange(60)
    table = pd.DataFrame({"lon_deg": 5, "lon_min": minutes, "lat_deg": 50, "lat_min": minutes[::-1], "lat_dir": "S"})
    zones = xs.soil_zones(table.assign(ph=np.random.default_rng(0).normal([4, 8] * 30, 0.3)), n_components=2)
    assert list(zones.values) == ["ph"]
    np.testing.assert_allclose(zones.places, np.column_stack([5 + minutes / 60, -50 - minutes[::-1] / 60]))


def test_repeated_columns_matter_only_if_they_are_used(tmp_path):
    table = pd.concat([CLEAN, CLEAN.rock.rename("method"), CLEAN.site.rename("method")], axis=1)
    for source in (table, written(tmp_path, table.to_csv(index=False))):
        xr.testing.assert_identical(prepared(source), prepared(CLEAN.assign(method_1=CLEAN.rock, method_2=CLEAN.site)))
    with pytest.raises(ValueError, match="Duplicate column 'x'"):
        prepared(pd.concat([CLEAN, CLEAN.x + 100], axis=1))


@pytest.mark.parametrize("statistics", [["mean"], ["median"], ["sum"], ["min", "max", "mean", "std"]])
def test_a_summary_row_under_any_label(tmp_path, statistics):
    summary = CLEAN[["soc", "x", "y"]].assign(x=CLEAN.x + np.arange(30)).agg(statistics).round(2)
    table = pd.concat([CLEAN.assign(x=CLEAN.x + np.arange(30)), summary.assign(site="Średnia")], ignore_index=True)
    for source in (table, written(tmp_path, table.to_csv(index=False))):
        with pytest.raises(ValueError, match="row.*looks like (a total|the mean|the median) of the other rows"):
            prepared(source)


@given(st.integers(5, 40), st.integers(0, 2**16))
def test_an_ordinary_last_row_is_no_summary(tmp_path, rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"id": np.arange(rows), "top": 0, "class": rng.integers(0, 3, rows), "n": rng.integers(1, 4, rows)}
    )
    assert (
        len(read_table(written(tmp_path, table.assign(ph=rng.normal(6, 1, rows).round(1)).to_csv(index=False)))) == rows
    )


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (["< LOD", *CLEAN.soc[1:]], "detection limit"),
        (["n.d.", *CLEAN.soc[1:]], "detection limit"),
        (["2-4", *CLEAN.soc[1:]], "That is a range"),
        (pd.Categorical([10, 20] * 15), "holds classes"),
    ],
)
def test_a_target_that_is_no_measurement_says_what_it_is(target, message):
    with pytest.raises(ValueError, match=message):
        prepared(CLEAN.assign(soc=target))
    with pytest.raises(TypeError, match="A target is needed"):
        prepared(CLEAN, None)


@pytest.mark.parametrize(("cell", "extent"), [("Z1048576", "row 1,048,576 and column 26"), ("XFD900", "column 16,384")])
def test_a_stray_cell_far_from_the_table_is_refused(tmp_path, cell, extent):
    CLEAN.to_excel(path := tmp_path / "a.xlsx", index=False)
    book = openpyxl.load_workbook(path)
    book.active[cell].number_format = "0.0"
    book.save(path)
    assert len(read_table(path)) == 30
    book.active[cell] = "checked"
    book.save(path)
    with pytest.raises(ValueError, match=f"{extent}.*Delete the stray cells"):
        read_table(path)


def test_a_stray_cell_in_an_open_document_is_refused(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>a</text:p></table:table-cell>'
    gap = '<table:table-row table:number-rows-repeated="999999"><table:table-cell/></table:table-row>'
    last = f'<table:table-row><table:table-cell table:number-columns-repeated="25"/>{cell}</table:table-row>'
    path = zipped(tmp_path / "a.ods", **{"content.xml": f'<table:table table:name="a">{gap}{last}</table:table>'})
    with pytest.raises(ValueError, match="row 1,000,000 and column 26"):
        read_table(path)


@pytest.mark.parametrize("name", ["a.xlsx", "a.kmz", "a.zip", "a.ods", "a.csv.gz"])
def test_a_small_file_may_not_unpack_past_the_limit(monkeypatch, tmp_path, name):
    monkeypatch.setattr(archives, "UNPACKED_BYTES", (2**20, 2**22))
    content = b"a" * 2**21
    path = written(tmp_path, gzip.compress(content), name) if "gz" in name else zipped(tmp_path / name, part=content)
    with pytest.raises(ValueError, match=f"{name}.*unpacks to more than 1 MB"):
        read_table(path)


def test_an_archive_that_understates_its_size_is_refused(tmp_path):
    path = zipped(tmp_path / "a.kmz", **{"doc.kml": b"a" * 2**21})
    path.write_bytes(re.sub(re.escape((2**21).to_bytes(4, "little")), b"\1\0\0\0", path.read_bytes()))
    with pytest.raises(ValueError, match="doc.kml is damaged"):
        read_table(path)
