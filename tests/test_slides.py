import json

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from histolink import SlideError
from histolink.slides.opening import open_slide
from histolink.slides.slide import Box
from histolink.slides.synthetic import write_pyramid
from histolink.slides.view import View
from scanners import write_dicom, write_mrxs, write_ome, write_svs
from support import assert_same_nuclei, disc, feature, save_field, save_regions, tissue

WHITE = np.full(3, 255.0)
PER_CM = {"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}


@pytest.fixture(scope="module")
def core():
    """A round piece of tissue on glass, at 0.25 µm per pixel."""
    return tissue(disc((1100, 1300), 700, 520, 450), mpp=0.25)


def _deep(pixels, bits):
    return (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)


def _with_alpha(pixels):
    """Transparent over black, in a corner that holds no tissue."""
    rgba = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    rgba[:, :200] = 0
    return rgba


def _pure_white_margin(pixels):
    pixels = (pixels * 0.92).astype(np.uint8)
    pixels[:, :200] = 255
    return pixels


FORMATS = {
    "a.png": lambda path, pixels: save_field(path, pixels, 0.25),
    "alpha.png": lambda path, pixels: save_field(path, _with_alpha(pixels), 0.25),
    "filled_white.png": lambda path, pixels: save_field(path, _pure_white_margin(pixels), 0.25),
    "filled_black.png": lambda path, pixels: save_field(path, _with_alpha(pixels)[..., :3], 0.25),
    "16.png": lambda path, pixels: path.write_bytes(imagecodecs.png_encode(_deep(pixels, 16))),
    "12.png": lambda path, pixels: path.write_bytes(imagecodecs.png_encode(_deep(pixels, 12))),
    "a.JPG": lambda path, pixels: Image.fromarray(pixels).save(path, quality=92),
    "really_png.jpg": lambda path, pixels: Image.fromarray(pixels).save(path, "png"),
    "strips.tif": lambda path, pixels: tifffile.imwrite(path, pixels, compression="lzw", rowsperstrip=37, **PER_CM),
    "jpeg_strips.tif": lambda path, pixels: tifffile.imwrite(path, pixels, compression="jpeg", **PER_CM),
    "alpha.tif": lambda path, pixels: tifffile.imwrite(path, _with_alpha(pixels), **PER_CM),
    "16.tif": lambda path, pixels: tifffile.imwrite(path, _deep(pixels, 16), byteorder=">", **PER_CM),
    "12_tiled.tif": lambda path, pixels: tifffile.imwrite(path, _deep(pixels, 12), tile=(128, 128), **PER_CM),
    "planar.tif": lambda path, pixels: tifffile.imwrite(
        path, np.moveaxis(pixels, 2, 0), photometric="rgb", planarconfig="separate", **PER_CM
    ),
    "imagej.tif": lambda path, pixels: tifffile.imwrite(
        path, pixels, imagej=True, resolution=(4, 4), metadata={"unit": "micron"}
    ),
    "pyramid.tif": lambda path, pixels: write_pyramid(path, pixels, 0.25),
    "a.ome.tif": lambda path, pixels: write_ome(path, pixels, 0.25, compression="jpeg"),
    "planes.ome.tif": lambda path, pixels: write_ome(path, pixels, 0.25, planar=True, compression="zlib"),
    "a.svs": lambda path, pixels: write_svs(path, pixels, 0.25),
    "jpeg2000.svs": lambda path, pixels: write_svs(path, pixels, 0.25, "aperio_jp2000_rgb"),
    "dicom": lambda path, pixels: write_dicom(path, pixels, 0.25),
}
WITHOUT_PIXEL_SIZE = ("16.png", "12.png", "a.JPG", "really_png.jpg")


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_nuclei_that_were_drawn(name, core, tmp_path, prelabel):
    FORMATS[name](tmp_path / name, core.pixels())
    result = prelabel(tmp_path / name, "--marker", "er", *["--mpp", 0.25] * (name in WITHOUT_PIXEL_SIZE))
    assert_same_nuclei(result.centres, core.centres, within=3)
    counts = [int(result.row()[column]) for column in ("negative", "weak", "moderate", "strong")]
    assert counts == pytest.approx(np.bincount(core.classes), abs=4)
    assert float(result.row()["area_mm2"]) == pytest.approx(np.pi * 0.1125**2, rel=0.1)


@pytest.mark.parametrize(
    "mpp",
    [(0.11, 0.11), (0.228, 0.228), (0.243, 0.243), (0.35, 0.35), (0.46, 0.46), (0.9, 0.9), (0.25, 0.5), (0.4, 0.2)],
)
def test_any_pixel_size_gives_the_same_nuclei_and_areas(mpp, core, tmp_path, prelabel):
    zoom = 0.25 / np.array(mpp)
    pixels = cv2.resize(core.pixels(), None, fx=zoom[0], fy=zoom[1], interpolation=cv2.INTER_AREA)
    tifffile.imwrite(tmp_path / "a.tif", pixels, resolution=tuple(1e4 / np.array(mpp)), resolutionunit="centimeter")
    result = prelabel(tmp_path / "a.tif")
    assert_same_nuclei(result.centres / zoom, core.centres, within=3)
    drawn = np.bincount(core.labels.ravel())[1:].mean() * 0.25**2
    assert result.cells["area_um2"].mean() == pytest.approx(drawn, rel=0.3)


@pytest.mark.parametrize(
    "write",
    [
        lambda path, pixels: Image.fromarray(pixels).save(path, "png"),
        lambda path, pixels: Image.fromarray(pixels).save(path, "jpeg", dpi=(72, 72)),
        lambda path, pixels: tifffile.imwrite(path, pixels),
        lambda path, pixels: tifffile.imwrite(
            path, pixels, resolution=(300, 300), resolutionunit="inch", tile=(256, 256)
        ),
        lambda path, pixels: write_ome(path, pixels, 1.0),
    ],
)
def test_without_a_believable_pixel_size_it_names_mpp(write, mixed, tmp_path, prelabel):
    write(tmp_path / "a.tif", mixed.pixels())
    result = prelabel(tmp_path / "a.tif")
    assert (result.status, result.rows) == (2, [])
    assert "--mpp" in result.err
    assert prelabel(tmp_path / "a.tif", "--mpp", "0.5").status == 0


@pytest.mark.parametrize("mpp", ["0", "-1", "nan", "40", "big", "0.25x0.5x1"])
def test_bad_mpp_is_refused(mpp, field, prelabel):
    result = prelabel(field, f"--mpp={mpp}")
    assert result.status == 2
    assert "--mpp must be" in result.err


def test_overriding_a_stated_pixel_size_is_flagged(field, prelabel):
    assert "mpp_overridden" in prelabel(field, "--mpp", "0.4x0.5").row()["flags"]
    assert "mpp_overridden" not in prelabel(field, "--mpp", "0.5").row()["flags"]


@pytest.fixture
def mrxs(core, tmp_path):
    """The core lies at (768, 512) in a larger frame, of which only the part around it was scanned."""
    pixels = np.full((2048, 2560, 3), 243, np.uint8)
    pixels[512:1612, 768:2068] = core.pixels()
    scanned = np.zeros((8, 10), bool)
    scanned[2:7, 3:8] = True
    scanned[6, 3:5] = scanned[2, 3] = False
    return write_mrxs(tmp_path / "case.mrxs", pixels, scanned, 0.25)


def test_mrxs_with_bounds_and_empty_areas(mrxs, core, prelabel):
    with openslide.OpenSlide(mrxs) as reference:
        assert [reference.properties[f"openslide.bounds-{axis}"] for axis in "xy"] == ["768", "512"]
        assert reference.read_region((800, 1600), 0, (1, 1)).getpixel((0, 0))[3] == 0
    result = prelabel(mrxs.parent, "--marker", "er")
    assert_same_nuclei(result.centres, core.centres + np.array([768, 512]), within=3)
    assert float(result.row()["area_mm2"]) == pytest.approx(np.pi * 0.1125**2, rel=0.1)
    for_qupath = shapely.get_parts(shapely.from_geojson(result.file("cells.geojson").read_text()))
    assert shapely.get_coordinates(shapely.centroid(for_qupath)) == pytest.approx(result.centres - (768, 512), abs=1e-6)
    assert json.loads(result.file("slide.json").read_text())["stains"]["white"] == pytest.approx([243] * 3, abs=2)


def test_mrxs_regions_are_in_qupaths_frame(mrxs, core, tmp_path, prelabel):
    rois = save_regions(tmp_path / "rois.geojson", feature(shapely.box(400, 200, 800, 700)))
    inside = core.centres[Box(400, 200, 800, 700).holds(core.centres)]
    assert_same_nuclei(prelabel(mrxs, "--rois", rois).centres - (768, 512), inside, within=3)


@pytest.mark.parametrize("name", ["Data0000.dat", "Data0001.dat", "Data0003.dat", "Index.dat", "Slidedat.ini"])
def test_mrxs_with_a_missing_file_fails_by_name(name, mrxs, prelabel):
    (mrxs.with_suffix("") / name).unlink()
    result = prelabel(mrxs)
    assert (result.status, result.rows) == (1, [])
    assert "case.mrxs" in result.err
    assert name in result.err


def test_tiles_that_a_tiff_leaves_out_are_glass(core, tmp_path, prelabel):
    pixels = core.pixels()
    tiles = (
        None if left == 128 else pixels[top : top + 128, left : left + 128]
        for top in range(0, 1100, 128)
        for left in range(0, 1300, 128)
    )
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=pixels.shape, dtype=np.uint8, tile=(128, 128), **PER_CM)
    assert_same_nuclei(prelabel(tmp_path / "a.tif").centres, core.centres, within=3)


def test_pale_tissue_is_found_and_uneven_glass_is_skipped(tmp_path, prelabel):
    pale = tissue(disc((2400, 3200), 900, 1000, 500), shares=(1, 0, 0, 0), counterstain=0.12)
    lamp = np.linspace(1, 0.94, 3200)[:, None] * (228, 226, 214) / 243
    noise = np.random.default_rng(0).normal(0, 2, (2400, 3200, 1))
    write_pyramid(tmp_path / "a.tif", (pale.pixels() * lamp + noise).astype(np.uint8), 0.5)
    result = prelabel(tmp_path / "a.tif", "--marker", "er")
    assert_same_nuclei(result.centres, pale.centres, share=0.97)
    assert float(result.row()["area_mm2"]) == pytest.approx(np.pi * 0.25**2, rel=0.1)


@pytest.mark.parametrize("write", [save_field, lambda path, pixels: write_pyramid(path, pixels, 0.5)])
def test_bare_glass_has_no_score(write, tmp_path, prelabel):
    write(tmp_path / "a.tif", np.random.default_rng(0).normal(236, 2, (700, 900, 3)).astype(np.uint8))
    result = prelabel(tmp_path / "a.tif", "--marker", "er", "--all-tumour")
    row = result.row()
    assert (row["cells"], row["percent_positive"], row["allred"], row["status"], row["flags"]) == (
        "0",
        "",
        "",
        "",
        "no_cells",
    )
    assert len(result.cells["id"]) == 0
    assert json.loads(result.file("cells.geojson").read_text())["features"] == []


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (40, 17)])
def test_tiny_pictures_are_analysed(size, mixed, tmp_path, prelabel):
    pixels = cv2.resize(mixed.pixels(), (700, 700))[: size[0], : size[1]]
    assert prelabel(save_field(tmp_path / "a.png", pixels, 0.25)).status == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda path, glow: tifffile.imwrite(path, glow, **PER_CM),
        lambda path, glow: tifffile.imwrite(path, np.dstack([glow // 9, glow // 3, glow]), **PER_CM),
        lambda path, glow: tifffile.imwrite(
            path,
            np.stack([glow] * 3).astype(np.uint16) * 9,
            ome=True,
            photometric="minisblack",
            metadata={"axes": "CYX"},
        ),
        lambda path, glow: tifffile.imwrite(path, np.stack([glow] * 5), ome=True, metadata={"axes": "CYX"}),
    ],
)
def test_fluorescence_is_refused(write, core, tmp_path, prelabel):
    write(tmp_path / "a.tif", (core.haematoxylin * 450 + 12).clip(0, 255).astype(np.uint8))
    result = prelabel(tmp_path / "a.tif", "--mpp", 0.25)
    assert result.status == 2
    assert "fluorescence" in result.err


def test_stacks_are_refused_and_extra_images_flagged(mixed, tmp_path, prelabel):
    tifffile.imwrite(tmp_path / "z.tif", np.stack([mixed.pixels()] * 2), ome=True, metadata={"axes": "ZYXS"})
    assert "stack of planes" in prelabel(tmp_path / "z.tif", "--mpp", 0.5).err
    with tifffile.TiffWriter(tmp_path / "two.tif", ome=True) as file:
        file.write(mixed.pixels())
        file.write(mixed.pixels()[:400])
    assert "other_images_in_file" in prelabel(tmp_path / "two.tif", "--mpp", 0.5).row()["flags"]


def test_a_picture_past_the_limit_is_refused_from_its_header(tmp_path, prelabel):
    Image.new("1", (20_000, 20_000)).save(tmp_path / "a.png")
    assert "100 megapixels" in prelabel(tmp_path / "a.png", "--mpp", 0.5).err


def test_real_scanner_files(data, prelabel):
    result = prelabel(data / "wsi_formats")
    assert result.status == 1
    assert {row["slide"] for row in result.rows} == {"CMU-1-Small-Region.svs", "boxes_0.dcm"}
    assert int(result.row(slide="CMU-1-Small-Region.svs")["cells"]) > 1000
    causes = {
        failure["slide"]: failure["cause"]
        for failure in json.loads((result.folder / "run.json").read_text())["failures"]
    }
    assert set(causes) == {"small_dicom.dcm", "test3-TRITC.ndpi", "unopenable.tiff", "unreadable.svs"}
    assert "fluorescence" in causes["test3-TRITC.ndpi"]


def test_direct_decoding_equals_openslide(data):
    path = data / "wsi_formats" / "CMU-1-Small-Region.svs"
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        expected = np.asarray(reference.read_region((700, 901), 0, (1520, 600)))[..., :3]
        assert np.array_equal(slide.levels[0].read(Box(700, 901, 2220, 1501)), expected)


@pytest.fixture(scope="module")
def pyramid(core, tmp_path_factory):
    path = tmp_path_factory.mktemp("pyramid") / "a.tif"
    write_pyramid(path, core.pixels()[:1001, :1203], 0.25)
    return path


@settings(max_examples=60)
@given(st.floats(0.15, 3), st.integers(-60, 300), st.integers(-60, 300), st.integers(1, 200), st.integers(1, 90))
def test_a_pixel_does_not_depend_on_the_box_it_is_read_in(pyramid, mpp, left, top, side, margin):
    with open_slide(pyramid) as slide:
        view, box = View(slide, slide.mpp, mpp), Box(left, top, left + side, top + side)
        around = view.read(box.grown(margin), WHITE)[box.slices_in(box.grown(margin))]
        assert abs(view.read(box, WHITE).astype(int) - around).max() <= 1


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "strips.tif", "pyramid.tif", "a.ome.tif", "a.svs"])
def test_damaged_files_are_read_or_refused_and_truncated_ones_refused(name, core, tmp_path):
    def read_whole(content):
        (tmp_path / name).write_bytes(content)
        with open_slide(tmp_path / name) as slide:
            for level in slide.levels:
                level.read(Box(0, 0, min(level.width, 600), min(level.height, 600)))

    FORMATS[name](tmp_path / name, core.pixels()[300:812, 400:912])
    whole = (tmp_path / name).read_bytes()
    for share in (0, 0.001, 0.3, 0.7):
        with pytest.raises(SlideError):
            read_whole(whole[: int(share * len(whole))])
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(40):
        content = np.frombuffer(whole, np.uint8).copy()
        content[rng.integers(0, 400, 4)] = rng.integers(0, 256, 4)
        try:
            read_whole(content.tobytes())
        except SlideError:
            refused += 1
    assert refused > 0


def test_a_damaged_jpeg_tile_is_an_error_and_not_a_grey_square(core, tmp_path, prelabel):
    write_pyramid(tmp_path / "a.tif", core.pixels(), 0.25)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        middle = file.pages[0].dataoffsets[14] + file.pages[0].databytecounts[14] // 2
    with (tmp_path / "a.tif").open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9" * 50)
    result = prelabel(tmp_path / "a.tif")
    assert (result.status, result.rows) == (1, [])
    assert not (result.folder / "a.tif").exists()
