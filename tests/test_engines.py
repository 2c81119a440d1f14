"""The engines against their own packages, with small models that those packages train."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import histolink
from histolink.agreement.matching import match_outlines, match_points
from histolink.painting import painted
from histolink.segment.builtin import SHIPPED
from histolink.segment.engine import Survey
from histolink.segment.masks import detections_of
from histolink.segment.percentiles import Percentiles
from histolink.segment.polygon_overlap import shared_area, without_overlaps
from histolink.segment.runtime import Network
from histolink.segment.seams import SLACK, Seams
from histolink.slides.slide import Box
from histolink.slides.synthetic import write_pyramid
from support import assert_same_nuclei, save_dataset, save_field, tissue


def normalised(pixels, high):
    low, high = np.percentile(pixels, [1, high], axis=(0, 1))
    return ((pixels - low) / (high - low)).astype(np.float32)


def shapes(result):
    return shapely.from_wkb(result.cells["geometry"])


@pytest.fixture(scope="module", autouse=True)
def cellpose_3(installed_apart):
    """This process gets the version that can be trained on a CPU. Its children get the extra's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(installed_apart("--no-deps", "cellpose==3.1.1.3")["PYTHONPATH"])
        yield


@pytest.fixture(scope="module")
def lessons():
    """Two are half glass, of which a model would otherwise know nothing."""
    masks = [np.tile(np.arange(128) < (64 if seed in (2, 3) else 128), (128, 1)) for seed in range(8)]
    return [tissue(mask, seed=seed, spacing_um=13 + seed) for seed, mask in enumerate(masks)]


@pytest.fixture(scope="module")
def cut(mixed):
    """No stride divides its sides, and its edges cut nuclei."""
    return mixed.pixels()[17:358, 20:423].copy()


@pytest.fixture(scope="module")
def stardist_folder(lessons, tmp_path_factory):
    import tensorflow
    from stardist.models import Config2D, StarDist2D

    tensorflow.keras.utils.set_random_seed(0)
    small = {"unet_n_depth": 2, "unet_n_filter_base": 16, "net_conv_after_unet": 32, "train_patch_size": (64, 64)}
    config = Config2D(
        n_rays=24, grid=(2, 2), n_channel_in=3, train_learning_rate=3e-3, train_tensorboard=False, **small
    )
    model = StarDist2D(config, "small", str(tmp_path_factory.mktemp("stardist")))
    pictures, labels = [normalised(own.pixels(), 99.8) for own in lessons], [own.labels for own in lessons]
    model.train(pictures, labels, (pictures[:2], labels[:2]), epochs=1, steps_per_epoch=400, seed=0)
    (model.logdir / "thresholds.json").write_text(json.dumps({"prob": 0.45, "nms": 0.3}))
    return model.logdir


@pytest.fixture(scope="module")
def exported_folder(stardist_folder):
    return histolink.export(stardist_folder, stardist_folder.with_name("exported"))


@pytest.fixture(scope="module")
def cellpose_file(lessons, tmp_path_factory):
    import torch
    from cellpose import models, train

    torch.manual_seed(0)
    network = models.CellposeModel(mkldnn=False, diam_mean=17.0).net
    pictures, labels = [own.pixels() for own in lessons], [own.labels.copy() for own in lessons]
    options = {"n_epochs": 50, "batch_size": 4, "bsize": 48, "learning_rate": 3e-3, "channels": [0, 0]}
    return train.train_seg(network, pictures, labels, save_path=tmp_path_factory.mktemp("cellpose"), **options)[0]


@pytest.fixture(scope="module")
def bunet_folder(lessons, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bunet")
    dataset = save_dataset(folder / "data", [(own, None) for own in lessons])
    return histolink.train(dataset, folder / "model", engine="bunet", steps=90, learning_rate=3e-3, hold_out=0).output


@pytest.fixture(params=["stardist_folder", "exported_folder", "cellpose_file", "bunet_folder"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("folder", ["stardist_folder", "exported_folder"])
def test_stardist_finds_its_packages_nuclei(folder, stardist_folder, cut, tmp_path, prelabel, request):
    from stardist.models import StarDist2D

    labels, _ = StarDist2D(None, "small", stardist_folder.parent).predict_instances(normalised(cut, 99.8))
    result = prelabel(save_field(tmp_path / "cut.png", cut), "--model", request.getfixturevalue(folder))
    assert labels.max() > 100
    assert match_outlines(shapes(result), labels, min_iou=0.8).f1 >= 0.99
    assert "states no pixel size" in result.err


def test_cellpose_finds_its_packages_nuclei(cellpose_file, cut, tmp_path, prelabel):
    from cellpose import models

    labels = models.CellposeModel(pretrained_model=str(cellpose_file)).eval(cut, channels=[0, 0], min_size=5)[0]
    result = prelabel(save_field(tmp_path / "cut.png", cut), "--engine", "cellpose", "--model", cellpose_file)
    assert labels.max() > 100
    assert match_outlines(shapes(result), labels, min_iou=0.8).f1 >= 0.99


def test_every_engine_scores_a_slide_at_another_pixel_size_without_seams(model, tmp_path, prelabel):
    mask = np.zeros((800, 1300), bool)
    mask[60:700, 60:700] = True
    drawn = tissue(mask, mpp=0.25)
    noisy = np.clip(drawn.pixels() + np.random.default_rng(0).normal(0, 1.5, (*mask.shape, 3)), 0, 255)
    field = save_field(tmp_path / "field.png", noisy.astype(np.uint8), 0.25)
    options = "--model", model, "--model-mpp", 0.5, "--marker", "er"
    # Cellpose pads a small tile to several of its own blocks, which is slow.
    side = 256 if model.is_file() else 128
    whole, tiled = prelabel(field, *options), prelabel(field, *options, "--tile-size", side)
    assert_same_nuclei(tiled.centres, whole.centres, within=4, share=0.95)
    assert_same_nuclei(tiled.centres, drawn.centres, within=8, share=0.9)
    assert tiled.centres[:, 0].max() < 720
    assert shapely.is_valid(shapes(tiled)).all()
    matching = match_points(tiled.centres, drawn.centres, 8)
    assert (
        np.mean((tiled.cells["class"][matching.found] == "negative") == (drawn.classes[matching.reference] == 0)) > 0.97
    )
    assert tiled.row()["allred"]


def test_no_engine_finds_nuclei_on_glass(model, tmp_path, prelabel):
    glass = np.random.default_rng(0).normal(238, 2, (200, 260, 3)).astype(np.uint8)
    assert prelabel(save_field(tmp_path / "glass.png", glass), "--model", model).row()["cells"] == "0"


def test_a_large_slide_is_normalised_by_its_tissue(exported_folder, tmp_path, prelabel):
    mask = np.zeros((2100, 2100), bool)
    mask[900:1200, 900:1200] = True
    drawn = tissue(mask)
    write_pyramid(tmp_path / "slide.tif", drawn.pixels(), 0.5)
    assert_same_nuclei(prelabel(tmp_path / "slide.tif", "--model", exported_folder).centres, drawn.centres, 4, 0.95)


def test_an_exported_model_needs_no_tensorflow(exported_folder, field, tmp_path):
    code = "import sys, histolink; histolink.prelabel(*sys.argv[1:3], model=sys.argv[3]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, field, tmp_path / "out", exported_folder], text=True)
    assert not {"tensorflow", "stardist", "torch"} & set(loaded.split())
    assert json.loads((tmp_path / "out" / "run.json").read_bytes())["model"]["engine"] == "stardist"


@pytest.mark.parametrize("start", ["stardist_folder", "cellpose_file", "bunet_folder"])
def test_each_engine_fine_tunes_and_leaves_its_start_alone(start, lessons, mixed, field, tmp_path, prelabel, request):
    start = request.getfixturevalue(start)
    files = [start] if start.is_file() else [path for path in start.iterdir() if path.is_file()]
    before = [path.read_bytes() for path in files]
    dataset = save_dataset(tmp_path / "data", [(own, None) for own in lessons[:5]])
    histolink.train(dataset, tmp_path / "tuned", model=start, steps=1)
    trained = histolink.train(dataset, tmp_path / "tuned", model=start, steps=2)
    assert trained.steps == 2
    assert trained.figures["instance_f1"] > 0.8 * trained.start_figures["instance_f1"] > 0.5
    assert [path.read_bytes() for path in files] == before
    result = prelabel(field, "--model", trained.output)
    assert not result.err.count("states no pixel size")
    assert match_points(result.centres, mixed.centres, 4).f1 > 0.8


@pytest.mark.parametrize("options", [["stardist"], ["cellpose"], ["bunet", "--plain"]])
def test_each_engine_trains_from_scratch(options, lessons, field, tmp_path, command, prelabel):
    dataset = save_dataset(tmp_path / "data", [(own, None) for own in lessons[:2]])
    trained = command("train", dataset, "-o", tmp_path / "model", "--from-scratch", "--steps", 2, "--engine", *options)
    assert "did not beat the built-in model" in trained.err
    result = prelabel(save_field(field, lessons[0].pixels()), "--model", tmp_path / "model")
    assert json.loads((result.folder / "run.json").read_bytes())["model"]["engine"] == options[0]


def test_published_stardist_models_load_by_name(stardist_folder, mixed, tmp_path, prelabel, monkeypatch):
    """The package's own registry and download, pointed at a local copy of a small model."""
    from csbdeep.models import pretrained
    from stardist.models import StarDist2D

    from histolink.results.files import file_digest

    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    entry, archive = pretrained._MODELS[StarDist2D]["2D_versatile_he"], tmp_path / "model.zip"
    monkeypatch.setitem(entry, "url", archive.as_uri())
    field = save_field(tmp_path / "field.png", mixed.pixels(), 0.25)
    offline = prelabel(field, "--engine", "stardist")
    assert (offline.status, "2D_versatile_he could not be downloaded" in offline.err) == (2, True)
    assert not offline.folder.exists()
    shutil.make_archive(archive.with_suffix(""), "zip", stardist_folder)
    monkeypatch.setitem(entry, "hash", file_digest(archive))
    assert_same_nuclei(prelabel(field, "--engine", "stardist").centres, mixed.centres, 4, 0.9)
    assert "2D_paper_dsb2018" in prelabel(field, "--engine", "stardist", "--model", "2D_he").err


def test_published_cellpose_models_load_by_name(cellpose_file, mixed, tmp_path, prelabel, monkeypatch):
    import ssl

    from cellpose import models

    (hub := tmp_path / "hub").mkdir()
    monkeypatch.setattr(models, "MODEL_DIR", tmp_path / "cache")
    monkeypatch.setattr(models, "_MODEL_URL", hub.as_uri())
    context = ssl._create_default_https_context
    pixels = mixed.pixels()[:256, :256]
    field = save_field(tmp_path / "field.png", pixels)
    offline = prelabel(field, "--engine", "cellpose")
    assert (offline.status, "nuclei could not be downloaded" in offline.err) == (2, True)
    assert ssl._create_default_https_context is context
    assert "cyto3" in prelabel(field, "--engine", "cellpose", "--model", "nucleus").err

    shutil.copy(cellpose_file, hub / "nucleitorch_0")
    result = prelabel(field, "--engine", "cellpose")
    options = {"channels": [0, 0], "invert": True, "diameter": 17, "min_size": 5}
    labels = models.CellposeModel(model_type="nuclei").eval(pixels, **options)[0]
    assert len(shapes(result)) == pytest.approx(labels.max(), rel=0.05)
    assert json.loads((result.folder / "run.json").read_bytes())["model"]["mpp"] == 0.5


def test_cellpose_4_runs_and_trains_through_the_adapter(cellpose_file, lessons, tmp_path):
    """The real package and encoder class, at a toy size with random weights."""
    script = """
        import sys, histolink, numpy, pytest, segment_anything, torch
        from PIL import Image
        from segment_anything.build_sam import _build_sam
        segment_anything.sam_model_registry["vit_l"] = lambda _: _build_sam(32, 1, 2, [0])
        from cellpose import models, vit
        from histolink.segment.engine import Survey
        from histolink.segment.loading import load_engine

        old, data, out = sys.argv[1:]
        torch.manual_seed(0)
        torch.save(vit.CPSAM().state_dict(), f"{out}/sam")
        pixels = numpy.asarray(Image.open(f"{data}/images/field0.png"))
        survey = Survey(numpy.full(3, 243.0), 0.5, lambda: pixels.reshape(-1, 3))
        ours = load_engine("cellpose", f"{out}/sam").detector(survey)(pixels)
        theirs = models.CellposeModel(pretrained_model=f"{out}/sam").eval(pixels)
        assert numpy.corrcoef(ours.logits.ravel(), theirs[1][2].ravel())[0, 1] > 0.999
        histolink.train(data, f"{out}/tuned", model=f"{out}/sam", steps=2, hold_out=0)
        assert histolink.prelabel(f"{data}/images/field0.png", f"{out}/results", model=f"{out}/tuned").done
        with pytest.raises(histolink.InputError, match="for version 3, run pip"):
            load_engine("cellpose", old)
    """
    dataset = save_dataset(tmp_path / "data", [(lessons[0], None)])
    command = [sys.executable, "-c", textwrap.dedent(script), cellpose_file, dataset, tmp_path]
    subprocess.run(command, check=True)


class _Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_model_file_is_never_run(field, tmp_path, prelabel):
    (tmp_path / "model").write_bytes(pickle.dumps(_Runs(tmp_path / "ran"), protocol=2))
    result = prelabel(field, "--engine", "cellpose", "--model", tmp_path / "model")
    assert (result.status, "never run" in result.err, (tmp_path / "ran").exists()) == (2, True, False)


@pytest.mark.parametrize("place", ["outside.bin", "../outside.bin", "../../outside.bin", "{}/outside.bin"])
def test_a_network_reads_no_other_file(place, field, tmp_path, prelabel, monkeypatch):
    import onnx

    monkeypatch.chdir(tmp_path)
    path = shutil.copytree(SHIPPED, tmp_path / "model") / "int8.onnx"
    onnx.save(network := onnx.load(path), "split.onnx", save_as_external_data=True, location="outside.bin")
    for entry in (entry for tensor in network.graph.initializer for entry in tensor.external_data):
        entry.value = place.format(tmp_path) if entry.key == "location" else entry.value
    path.write_bytes(network.SerializeToString())
    assert "not a usable model" in prelabel(field, "--model", path.parent).err


def test_damaged_models_are_refused(stardist_folder, cellpose_file, bunet_folder, field, tmp_path, prelabel):
    import torch

    thresholds, swapped = shutil.copytree(stardist_folder, tmp_path / "a"), shutil.copytree(SHIPPED, tmp_path / "b")
    (thresholds / "thresholds.json").write_text('{"prob": 47, "nms": 0.3}')
    shutil.copy(bunet_folder / "network.onnx", swapped / "int8.onnx")
    torch.save({name: own * np.nan for name, own in torch.load(cellpose_file).items()}, tmp_path / "c")
    for model, message in ((thresholds, "between 0 and 1"), (swapped, "not a usable"), (tmp_path / "c", "not numbers")):
        result = prelabel(field, "--model", model)
        assert (result.status, message in result.err) == (2, True)


def test_no_model_or_engine_is_substituted(stardist_folder, field, tmp_path, prelabel, monkeypatch):
    shutil.copytree(stardist_folder, tmp_path / "empty", ignore=shutil.ignore_patterns("*.h5"))
    cases = {
        "no .h5 file": ["--model", tmp_path / "empty"],
        "one for stardist": ["--engine", "bunet", "--model", stardist_folder],
        "no published weights": ["--engine", "bunet"],
        "there is no model": ["--model", tmp_path / "absent"],
        "unknown engine": ["--engine", "hovernet"],
        "--model-mpp must be": ["--model-mpp", 40],
    }
    for message, options in cases.items():
        result = prelabel(field, *options)
        assert (result.status, message in result.err) == (2, True)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert 'pip install ".[stardist]"' in prelabel(field, "--model", stardist_folder).err


def stars(rng, count):
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    rays = (rng.uniform(3, 25, (count, 1)) * rng.uniform(0.7, 1.3, (count, 32))).astype(np.float32)
    points = rng.integers(0, 150, (count, 2))
    return points, rays, points[:, None] + rays[..., None] * np.column_stack([np.cos(angles), np.sin(angles)])


@given(st.integers(0, 1000))
def test_shared_area_is_exact(seed):
    first, second = stars(np.random.default_rng(seed), 2)[2]
    second += first.mean(axis=0) - second.mean(axis=0) + 6
    assert shared_area(first, second) == pytest.approx(shapely.intersection(*shapely.polygons([first, second])).area)


def test_suppression_is_stardists():
    from stardist.nms import non_maximum_suppression_inds

    same = []
    for seed in range(30):
        points, rays, polygons = stars(np.random.default_rng(seed), 80)
        theirs = non_maximum_suppression_inds(rays, points[:, ::-1], np.ones(80), 0.3, verbose=0)
        same.append(without_overlaps(polygons, 150, 0.3) == theirs)
    assert np.mean(same) > 0.99


@given(st.integers(0, 1000))
def test_any_mask_becomes_valid_outlines_that_cover_it(seed):
    rng = np.random.default_rng(seed)
    ragged, count = ndimage.label(rng.random((40, 40)) < 0.55)
    found = detections_of(ragged % 7, np.zeros(ragged.shape), 1.2)
    assert len(found.outlines) == min(count, 6)
    assert shapely.is_valid(shapely.polygons(found.outlines.round(2))).all()

    centre, radius = rng.uniform(10, 30, 2), rng.uniform(3, 14)
    disc = painted(np.array([shapely.Point(centre).buffer(radius)]), (40, 40))
    holed = disc.copy()
    holed[int(centre[1]), int(centre[0])], holed[0, 0] = 0, 2
    [outline] = shapely.polygons(detections_of(holed, np.zeros(disc.shape), 0.5).outlines)
    assert outline.area == pytest.approx(disc.sum(), rel=0.03)
    assert np.array(outline.centroid.coords[0]) == pytest.approx(np.argwhere(disc).mean(axis=0)[::-1] + 0.5, abs=0.1)


@given(st.integers(0, 1000))
def test_seams_keep_each_nucleus_once_when_tiles_disagree(seed):
    rng = np.random.default_rng(seed)
    centres = np.mgrid[8:384:16, 8:384:16].reshape(2, -1).T + rng.integers(0, 9, 2)
    centres, seams, kept = centres[(centres < 380).all(axis=1)], Seams(128), []
    for core in Box(0, 0, 384, 384).split(128):
        seen = centres + rng.uniform(-1.2, 1.2, centres.shape)
        offered = np.flatnonzero(core.grown(SLACK).holds(seen))
        kept += offered[seams.first_seen(core, seen[offered], np.full(len(offered), 6))].tolist()
    assert sorted(kept) == list(range(len(centres)))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("count", [2, 7, 1000])
def test_counted_percentiles_are_numpys(channels, count):
    pixels = np.random.default_rng(count).integers(0, 60, (1, count, 3), np.uint8)
    pixels[0, 0] += 190
    planes = pixels if channels == 3 else pixels.mean(axis=-1, keepdims=True)
    low, high = np.percentile(planes[0], [1, 99.95], axis=0)
    normalise = Percentiles(1, 99.95, channels, False).normaliser(Survey(np.full(3, 255.0), 0.5, lambda: pixels[0]))
    assert normalise(pixels) == pytest.approx((planes - low) / (high - low), abs=1e-5)


@pytest.mark.parametrize("shape", [{"unet_pool": (2, 4), "grid": (1, 2)}, {"unet_batch_norm": True, "n_classes": 2}])
def test_other_stardist_designs_export_to_the_same_maps(shape, tmp_path, capfd):
    from stardist.models import Config2D, StarDist2D

    model = StarDist2D(Config2D(unet_n_depth=2, unet_n_filter_base=16, **shape), "own", str(tmp_path))
    model.keras_model.save_weights(str(model.logdir / "weights_best.h5"))
    exported = histolink.export(model.logdir, tmp_path / "exported", model_mpp=0.5)
    picture = np.random.default_rng(0).random((64, 96, 1), np.float32)
    capfd.readouterr()
    maps = Network(exported / "network.onnx", picture, 1)(picture)
    assert not capfd.readouterr().err
    for ours, theirs in zip(maps, model.keras_model([picture[None]]), strict=False):
        assert ours == pytest.approx(theirs.numpy()[0], abs=1e-4)
