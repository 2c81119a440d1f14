"""Inputs at each limit work, and those past it are refused with nothing changed.

Where an input at the true limit would take seconds to make, the limit is lowered.
"""

import json
import struct
import zipfile

import numpy as np
import openpyxl
import pytest
import shapely
import tifffile
from PIL import Image

from histolink import InputError, SlideError, limits, shape_limits
from histolink.dataset import Field
from histolink.errors import LimitError
from histolink.platforms.cytomine.transport import reason_in
from histolink.platforms.geojson import read_regions
from histolink.platforms.qupath import bodies, java_objects
from histolink.platforms.qupath.datafile import DataFile
from histolink.platforms.qupath.project import Project
from histolink.profile import load_profiles
from histolink.regions import DrawnRegions, Region
from histolink.slides.opening import open_slide
from histolink.tables import read_table
from pathologist import builder, make_project
from support import feature, save_regions, snapshot

BOX = shapely.box(10, 10, 400, 400)
DEEP_JSON = "[" * 500_000 + "]" * 500_000


def scribble(vertices):
    """It crosses itself about a ninth of `vertices` squared times."""
    return shapely.Polygon(np.random.default_rng(0).uniform(0, 500, (vertices, 2)))


def nested(depth):
    shape = BOX
    for _ in range(depth - 1):
        shape = shapely.GeometryCollection([shape])
    return shape


def claiming(path, width, height, mpp=0.25):
    """A TIFF whose header states that size, and lists 2,000 large tiles that were never scanned."""
    tifffile.imwrite(
        path,
        np.zeros((16, 16, 3), np.uint8),
        tile=(16, 16),
        resolution=(1e4 / mpp,) * 2,
        resolutionunit=3,
        metadata=None,
    )
    tags = {"ImageWidth": width, "ImageLength": height, "TileWidth": 8192, "TileLength": 8192}
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in (tags | dict.fromkeys(["TileOffsets", "TileByteCounts"], (0,) * 2000)).items():
            file.pages[0].tags[name].overwrite(value, dtype="I")
    return path


@pytest.mark.parametrize(
    ("size", "mpp", "complaint"),
    [
        ((2**31 - 1, 2**31 - 1), 0.25, "too few tiles"),
        ((limits.SLIDE_SIDE + 1, 256), 0.05, "2,000,000 on a side"),
        ((320_000, 320_000), 0.25, "with a pyramid"),
        ((100_001, 256), 2, "200 mm on a side"),
        ((256, 256), 1e-4, "--mpp"),
    ],
)
def test_an_absurd_slide_fails_alone(size, mpp, complaint, tmp_path, field, prelabel):
    result = prelabel(claiming(tmp_path / "huge.tif", *size, mpp), field)
    assert result.status == 1
    assert complaint in result.err
    assert {row["slide"] for row in result.rows} == {field.name}


def test_slides_at_the_limits_open(tmp_path):
    for size in ((limits.SLIDE_SIDE, 256), (316_000, 316_000)):
        with open_slide(claiming(tmp_path / "large.tif", *size)) as slide:
            assert slide.bounds[2:] == size


@pytest.mark.parametrize("shape", [(1, 100_000, 3), (100_000, 1, 3)])
def test_a_slide_one_pixel_thick_has_no_nuclei(shape, tmp_path, prelabel):
    tifffile.imwrite(tmp_path / "thin.tif", np.full(shape, 240, np.uint8), photometric="rgb")
    assert prelabel(tmp_path / "thin.tif", "--mpp", 0.25).row()["cells"] == "0"


def test_a_datasets_pictures_have_the_limit_of_any_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MEGAPIXELS_AT_ONCE", 1)
    field = Field(tmp_path, "a", "", "", 0.5, tmp_path / "a.png")
    Image.new("L", (1000, 1000)).save(field.image_path)
    assert field.pixels().shape == (1000, 1000, 3)
    Image.new("L", (1000, 1001)).save(field.image_path)
    with pytest.raises(InputError, match=r"a\.png.*megapixels"):
        field.pixels()


@pytest.fixture
def few_vertices(monkeypatch):
    monkeypatch.setattr(limits, "VERTICES", 1001)


def ring(vertices):
    angles = np.linspace(0, 2 * np.pi, vertices - 1, endpoint=False)
    return shapely.Polygon(250 + 200 * np.column_stack([np.cos(angles), np.sin(angles)]))


OUTLINES = pytest.mark.parametrize(
    ("inside", "past", "complaint"),
    [
        (ring(1001), ring(1002), "more than 1,001 vertices"),
        (scribble(300), scribble(600), "crosses itself more than 20,000 times"),
        (nested(limits.NESTING - 1), nested(limits.NESTING + 1), "nested more than 64 deep"),
    ],
    ids=["vertices", "crossings", "nesting"],
)


@OUTLINES
def test_outlines_in_geojson(inside, past, complaint, tmp_path, few_vertices):
    [region] = read_regions(save_regions(tmp_path / "a.geojson", feature(inside)))
    assert region.shape.is_valid
    with pytest.raises(InputError, match=f"feature 2 .*{complaint}"):
        read_regions(save_regions(tmp_path / "a.geojson", feature(BOX), feature(past)))


@OUTLINES
def test_outlines_in_qupath(inside, past, complaint, tmp_path, field, qupath, few_vertices):
    person = make_project(tmp_path / "project", builder(field, (512, 512)))
    person.draw("inside", inside)
    assert person.annotation("inside")[1].roi.shape.is_valid
    person.draw("past", past)
    before = snapshot(person.project / "data")
    assert complaint in qupath("sync", person.project).err
    assert snapshot(person.project / "data") == before


@OUTLINES
def test_outlines_in_cytomine(inside, past, complaint, site, cytomine, few_vertices):
    shape_limits.check_outline(*shape_limits.from_wkt([inside.wkt]))
    site.roi["location"] = past.wkt
    assert complaint in cytomine("sync", status=None).err
    assert list(site.annotations.values()) == [site.roi]


def test_the_parts_of_an_outline_count_together(tmp_path):
    bars = [shapely.box(0, 2 * row, 200, 2 * row + 1) for row in range(100)]
    lattice = shapely.MultiPolygon([*bars, *shapely.transform(bars, lambda points: points[:, ::-1])])
    with pytest.raises(InputError, match="crosses itself"):
        read_regions(save_regions(tmp_path / "a.geojson", feature(lattice)))


def test_nesting_that_would_overflow_the_stack_is_refused():
    with pytest.raises(LimitError, match="nested"):
        shape_limits.from_wkb(struct.pack("<BII", 1, 7, 1) * 100_000 + BOX.wkb)
    with pytest.raises(LimitError, match="nested"):
        shape_limits.from_wkt(["GEOMETRYCOLLECTION(" * 100_000 + BOX.wkt + ")" * 100_000])
    with pytest.raises(LimitError, match="nested"):
        reason_in(json.loads('{"data":' * 500 + "1" + "}" * 500))


@pytest.mark.parametrize("options", [{"byte_order": 0}, {"flavor": "iso"}, {"include_srid": True}])
@pytest.mark.parametrize("height", [None, 3])
def test_nesting_is_found_behind_every_kind_of_geometry(options, height):
    def packed(depth):
        kinds = [shapely.Point(1, 2), BOX.exterior.interpolate(1), BOX.boundary, BOX - ring(9).buffer(-150)]
        shape = shapely.set_srid(shapely.GeometryCollection([*kinds, nested(depth - 1)]), 1)
        return shapely.to_wkb(shape if height is None else shapely.force_3d(shape, height), **options)

    assert len(shape_limits.from_wkb(packed(limits.NESTING)).geoms) == 5
    with pytest.raises(LimitError):
        shape_limits.from_wkb(packed(limits.NESTING + 1))


def test_number_of_regions(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "REGIONS", 3)
    regions = read_regions(save_regions(tmp_path / "a.geojson", *[feature(BOX)] * 3))
    assert len(DrawnRegions(regions, [], shapely.area).zones) == 3
    with pytest.raises(LimitError, match="more than 3 regions"):
        DrawnRegions(regions * 2, [], shapely.area)
    with pytest.raises(InputError, match="more than 3 regions"):
        read_regions(save_regions(tmp_path / "a.geojson", *[feature(BOX)] * 4))


def test_piled_up_regions():
    shape_limits.check_regions(np.full(1414, BOX))
    with pytest.raises(LimitError, match="1,000,000 pairs"):
        DrawnRegions([Region("copy", BOX)] * 1415, [], shapely.area)


def test_derived_classes(tmp_path):
    def from_geojson(depth):
        item = feature(BOX)
        for number in range(depth):
            item["properties"]["classification"] = {
                "name": number + 1,
                "parentClass": item["properties"]["classification"],
            }
        return read_regions(save_regions(tmp_path / "a.geojson", item))[0].class_name

    def from_qupath(depth):
        drawn = java_objects.annotation("id", "a", ":".join("a" * depth), 0, BOX)
        return DataFile(java_objects.data_file("{}", "UNSET", None, [drawn])).describe(0).class_name

    for read in (from_geojson, from_qupath):
        assert len(read(limits.NESTING).split(":")) == limits.NESTING
        with pytest.raises(InputError, match="a class is nested more than 64 deep"):
            read(limits.NESTING + 1)


def test_qupath_hierarchy():
    def hierarchy(depth):
        # An annotation's bytes are split where its children go, once its classes have been described.
        drawn = [java_objects.annotation("id", name, "", 0, BOX) for name in ("first", "other")]
        content = java_objects.data_file("{}", "UNSET", None, drawn)
        table = DataFile(content)._table
        start, end, at = table[2, [bodies.ITEM_START, bodies.ITEM_END, bodies.COUNT_AT]]
        opening = content[start : at + 2] + java_objects.child_count(1)
        chain = opening * (depth - 1) + content[start:end] + content[at + 6 : end] * (depth - 1)
        return DataFile(content[:start] + chain + content[end:]).image_data().hierarchy

    assert hierarchy(2000).parents.tolist() == [-1, -1, *range(1, 2000)]
    with pytest.raises(SlideError, match="nested too deeply"):
        hierarchy(2100)


def test_deep_json_and_toml(tmp_path, field):
    (tmp_path / "a.geojson").write_text(DEEP_JSON)
    (tmp_path / "a.toml").write_text(f"white = {'[' * 5000}{']' * 5000}")
    (tmp_path / "a.qpproj").write_text(DEEP_JSON)
    project = make_project(tmp_path / "project", builder(field, (512, 512))).project
    (project / "classifiers").mkdir()
    (project / "classifiers" / "classes.json").write_text(DEEP_JSON)
    for read, name in (
        (read_regions, "a.geojson"),
        (load_profiles, "a.toml"),
        (Project, "a.qpproj"),
        (lambda path: Project(path).listed_classes(), "project"),
    ):
        with pytest.raises(InputError, match="nested too deeply"):
            read(tmp_path / name)


def slides_in(path):
    return [(number, row["slide"]) for number, row in read_table(path, {"slide": ()})]


@pytest.mark.parametrize(
    ("read", "name", "megabytes"), [(slides_in, "a.csv", 64), (load_profiles, "a.toml", 1), (Project, "a.qpproj", 256)]
)
def test_file_sizes(read, name, megabytes, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(megabytes * limits.MB + 1)
    with pytest.raises(InputError, match=f"more than {megabytes} MB"):
        read(tmp_path / name)


def test_a_reply_past_the_limit_is_refused(site, cytomine, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_MB", 1)
    site.roi["location"] += " " * limits.MB
    assert "reply holds more than 1 MB" in cytomine("sync", status=None).err
    assert list(site.annotations.values()) == [site.roi]


@pytest.mark.parametrize(
    ("rows", "columns", "past", "complaint"),
    [(1, 16_384, (1, 16_385), "16,384 columns"), (999, 1, (1000, 1), "1,000 rows"), (199, 200, (200, 200), "cells")],
)
def test_table_sizes(rows, columns, past, complaint, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_ROWS", 1000)
    monkeypatch.setattr(limits, "TABLE_CELLS", 40_000)

    def table(rows, columns):
        (tmp_path / "a.csv").write_text("slide" + ",x" * (columns - 1) + "\na" * rows)
        return slides_in(tmp_path / "a.csv")

    assert len(table(rows, columns)) == rows
    with pytest.raises(InputError, match=complaint):
        table(*past)


def workbook(path, old, new):
    """A header and one row, with a change to the sheet's XML."""
    book = openpyxl.Workbook()
    book.active.append(["slide"])
    book.active.append(["a"])
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    assert old in members[sheet]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members | {sheet: members[sheet].replace(old, new)}).items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("claim", [b"A1:XFD1048576", b"A1:A1"])
def test_the_range_that_a_sheet_claims_does_not_matter(claim, tmp_path):
    assert slides_in(workbook(tmp_path / "a.xlsx", b"A1:A2", claim)) == [(2, "a")]


def test_workbooks_past_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_WORKBOOK_MB", 1)
    monkeypatch.setattr(limits, "TABLE_ROWS", 1000)
    with pytest.raises(InputError, match="unpacked, it holds more than 1 MB"):
        slides_in(workbook(tmp_path / "a.xlsx", b"<sheetData>", b"<sheetData>" + b" " * limits.MB))
    with pytest.raises(InputError, match="1,000 rows"):
        slides_in(workbook(tmp_path / "a.xlsx", b'<row r="2"', b'<row r="2000000000"'))
