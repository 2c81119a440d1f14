"""The three kinds of text file that users bring: GeoJSON, slide tables and profiles."""

import contextlib
import gzip
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from histolink import InputError, Profile
from histolink.markers.names import guess_marker
from histolink.platforms.geojson import read_regions
from histolink.platforms.slides_table import Entry, read_slides_table
from histolink.profile import load_profiles
from support import save_field

SQUARE = {"type": "Polygon", "coordinates": [[[0, 0], [10, 0], [10, 10], [0, 10], [0, 0]]]}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


def regions_of(folder, document):
    (folder / "a.geojson").write_text(json.dumps(document))
    return read_regions(folder / "a.geojson")


@pytest.mark.parametrize(
    "classification",
    [
        {"names": ["Tumor", "2+"]},
        {"name": "Tumor: 2+", "parentClass": {"name": "Tumor"}},
        {"name": "2+", "parentClass": {"name": "Tumor"}},
        "Tumor: 2+",
    ],
)
@pytest.mark.parametrize(
    "wrap", [lambda item: item, lambda item: [item], lambda item: {"type": "FeatureCollection", "features": [item]}]
)
def test_geojson_dialects(classification, wrap, tmp_path):
    properties = {"classification": classification, "measurements": [{"name": "x", "value": float("nan")}]}
    [region] = regions_of(tmp_path, wrap({"type": "Feature", "geometry": SQUARE, "properties": properties}))
    assert (region.class_name, region.shape.area) == ("Tumor: 2+", 100)


def test_packed_geojson(tmp_path):
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(json.dumps(SQUARE).encode("utf-8-sig")))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.geojson", json.dumps(SQUARE))
    assert read_regions(tmp_path / "a.geojson.gz") == read_regions(tmp_path / "a.zip") == regions_of(tmp_path, SQUARE)


def test_geojson_that_unpacks_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(b" " * (65 << 20), 1))
    with pytest.raises(InputError, match="64 MB"):
        read_regions(tmp_path / "a.geojson.gz")


def test_every_qupath_versions_export_gives_the_same_regions():
    exports = sorted(Path(__file__).with_name("data").glob("qupath/v*/**/*.geojson"))
    areas = {}
    for path in exports:
        with contextlib.suppress(InputError):
            areas.setdefault(path.name, []).append(
                sorted(round(region.shape.area, -2) for region in read_regions(path))
            )
    found = [versions for versions in areas.values() if versions]
    assert found
    assert all(len(versions) == 6 and versions.count(versions[0]) == 6 for versions in found)


def test_a_self_crossing_unclosed_ring_keeps_both_loops(tmp_path):
    [region] = regions_of(tmp_path, {"type": "Polygon", "coordinates": [[[0, 0], [10, 10], [10, 0], [0, 10]]]})
    assert region.shape.area == 50


def test_detections_points_and_lines_are_not_regions(tmp_path):
    others = [
        {"geometry": SQUARE, "properties": {"objectType": "detection"}},
        {"geometry": SQUARE, "id": "PathCellObject"},
        {"geometry": {"type": "LineString", "coordinates": [[0, 0], [5, 5]]}},
    ]
    assert len(regions_of(tmp_path, [*others, {"geometry": SQUARE}])) == 1
    with pytest.raises(InputError, match="no area annotation"):
        regions_of(tmp_path, others)


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        ({"type": "Polygon"}, "'coordinates' is missing"),
        ({"type": "Circle"}, "not a GeoJSON geometry"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, float("nan")], [1, 1]]]}, "coordinate"),
        (SQUARE | {"plane": {"z": 2}}, "another plane"),
    ],
)
def test_bad_geometry_names_the_feature(geometry, cause, tmp_path):
    with pytest.raises(InputError, match=f"feature 2 .*{cause}"):
        regions_of(tmp_path, [{"geometry": SQUARE}, {"geometry": geometry}])


words = st.sampled_from(
    [
        *("type", "Polygon", "MultiPolygon", "GeometryCollection", "FeatureCollection", "geometry", "geometries"),
        *("coordinates", "features", "properties", "classification", "name", "names", "plane"),
    ]
)
anything = st.recursive(
    st.none() | st.integers(-9, 9) | st.floats() | words | st.just(SQUARE),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(words, inner, max_size=4),
)
rings = st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=7), max_size=3)


@given(anything | rings.map(lambda rings: {"type": "Polygon", "coordinates": rings}))
def test_any_json_gives_valid_regions_or_an_input_error(scratch, document):
    with contextlib.suppress(InputError):
        shapes = [region.shape for region in regions_of(scratch, document)]
        assert shapely.is_valid(shapes).all()
        assert shapely.area(shapes).min() > 0


@pytest.fixture(scope="module")
def slides(scratch):
    return [scratch / "a" / "007.svs", scratch / "a" / "Zoë.tif", scratch / "b" / "Zoë.tif"]


@pytest.mark.parametrize(
    "text",
    [
        "slide,patient,marker\n007.svs,0012,er\nb/Zoë.tif,,ki67\n",
        "\ufeffSlide;Patient ID;Marker\r\n007;0012;ER\r\n;;\r\nb\\ZOË;n/a;Ki-67\r\n",
        'Slide list, 2026\n\nMARKER\tnotes\tFile name\tpatient\n er \t"a\tb"\t007.SVS\t0012\n'
        "MIB-1\t\tb/Zoe\u0308.tif\n",
        "sep=;\nslide;patient;marker\n007.svs;0012;er\nslide;patient;marker\nb/Zoë.tif;;ki67\n007.svs;0012;er",
    ],
)
def test_slide_tables_as_people_save_them(text, slides, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_slides_table(tmp_path / "a.csv", slides) == {
        slides[0]: Entry("0012", "er"),
        slides[2]: Entry("", "ki67"),
    }


def test_slide_table_in_a_workbook(slides, tmp_path):
    book = openpyxl.Workbook()
    for row in (["Run 4"], [], ["Slide", "Patient"], ["007", 15]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read_slides_table(tmp_path / "a.xlsx", slides) == {slides[0]: Entry("15")}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("slide,marker\n007,cd45", "row 2: unknown marker"),
        ("slide,marker\n007,er\n007.svs,pr", "row 3: .* other values"),
        ("slide,marker\nZoë,er", "row 2: .* fits both"),
        ("slide,marker\n,er", "row 2: it names no slide"),
        ("slide,patient\n007,Smith, Jo", "row 2: it has more cells"),
        ("slide,file\n007,007", "more than one column"),
        ("slide,profile\n007,absent.toml", "row 2: profile"),
        ("slide\n008", "names none of the slides"),
        ("name\n007", "no column named 'slide'"),
        ("slide\nZoë".encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_slide_tables_name_the_row_and_cause(content, cause, slides, tmp_path):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=cause):
        read_slides_table(tmp_path / "a.csv", slides)


@given(
    st.lists(st.sampled_from([*'",;\t\n\r\0 ', "slide", "marker", "patient", "profile", "007", "er", "published"])).map(
        "".join
    )
)
def test_any_table_gives_entries_or_an_input_error(scratch, slides, text):
    (scratch / "a.csv").write_bytes(f"slide,{text}".encode())
    with contextlib.suppress(InputError):
        assert set(read_slides_table(scratch / "a.csv", slides)) == {slides[0]}


def test_the_table_sets_patient_marker_and_profile(tmp_path, mixed, prelabel):
    for name in "abc":
        save_field(tmp_path / "slides" / f"{name}.png", mixed.pixels())
    (tmp_path / "lab.toml").write_text("[pr]\nweak = 0.5\nmoderate = 0.6\nstrong = 0.7")
    (tmp_path / "t.csv").write_text("slide,patient,marker,profile\na,P1,ki67,\nb,P2,pr,lab.toml\nlost,P3,er,")
    result = prelabel(tmp_path / "slides", "--slides-table", tmp_path / "t.csv", "--marker", "er")
    pooled = [(row["patient"], row["marker"], row["status"]) for row in result.rows if row["region"] == "all"]
    assert pooled == [("P1", "ki67", "high"), ("P2", "pr", "negative"), ("", "er", "positive")]
    assert "lost" in result.err
    assert "c.png" in result.err


def test_a_markers_section_overrides_the_top_of_a_profile(tmp_path):
    (tmp_path / "a.toml").write_text('format_version = 1\nWeak = 0.03\n[Ki-67]\nmin_cells = 400\nmethod = "Published"')
    profiles = load_profiles(tmp_path / "a.toml")
    assert profiles["er"] == Profile(weak=0.03)
    assert profiles["ki67"] == Profile(weak=0.03, min_cells=400, method="published")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("waek = 0.03", "unknown setting 'waek'"),
        ("weak = 0.975", "thresholds must rise"),
        ('weak = "0,03"', "weak must be a number"),
        ("weak = nan", "weak must be a number"),
        ("weak = 0,03", "line 1"),
        ("white = [255, 255]", "white must be"),
        ("dab = [0.6, 0.4, 0.2]", "not a colour"),
        ("[estrogen2]", "unknown marker"),
        ("[er]\n[ER]", "twice"),
        ("format_version = 2", "format_version is 2"),
    ],
)
def test_bad_profiles_name_the_cause(text, cause, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_profiles(tmp_path / "a.toml")


keys = st.sampled_from([*Profile.__dataclass_fields__, "format_version", "er.weak", "er", "pr.pr.dab"])
values = st.sampled_from(
    ["0.05", "1", "-inf", "true", '"average"', "[]", "[0, 0, 0]", "[0.7, 0.7, 0.2]", "[[1]]", "{}", "2020-01-01"]
)


@given(st.lists(st.tuples(keys, values), max_size=3))
def test_any_profile_is_usable_or_an_input_error(scratch, lines):
    (scratch / "a.toml").write_text("\n".join(f"{key} = {value}" for key, value in lines))
    with contextlib.suppress(InputError):
        profile = load_profiles(scratch / "a.toml")["er"]
        assert 0 <= profile.weak < profile.moderate < profile.strong <= 1


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        *[("case12_ER", "er"), ("B20-114 pgr", "pr"), ("12Ki67", "ki67"), ("x.Ki-67.scan", "ki67"), ("MIB1 a", "ki67")],
        *[
            ("cancer_border", "none"),
            ("ER_PR", "none"),
            ("ER_HER2", "none"),
            ("PR1234", "none"),
            ("PR-12 H&E", "none"),
            ("Müller", "none"),
            ("PR_2021_0042", "none"),
            ("ER-17 CK7", "none"),
            ("1er bloc", "none"),
        ],
    ],
)
def test_the_marker_is_taken_from_a_name_only_when_unambiguous(name, marker):
    assert guess_marker(name)[0] == marker
