"""`data.qpdata`: QuPath's own files read to its own answers, and anything else is refused."""

import contextlib
import json
import math

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from histolink import SlideError
from histolink.platforms.outline_keys import Outlines, keys_of, summarise
from histolink.platforms.qupath.datafile import DataFile
from histolink.platforms.qupath.java.compose import INTEGER, OBJECTS, Composer, JavaClass, New
from histolink.platforms.qupath.java.scan import MAGIC, StreamError, scan
from histolink.platforms.qupath.java.splice import splice
from histolink.platforms.qupath.java.values import Instance, Reader
from histolink.platforms.qupath.objects import JAVA_CLASSES, Changes, Detections, ids_of, keys_in
from histolink.platforms.qupath.rois import read_roi
from pathologist import FIXTURES, VERSIONS

FILES = sorted(FIXTURES.glob("v*/data/*/data.qpdata"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parts[-4]}-{path.parts[-2]}")


def stream_of(*values):
    return MAGIC + b"".join(map(Composer().encode, values))


def plain(value):
    return [plain(element) for element in value.elements] if isinstance(value, Instance) else value


def assert_roi(roi, expected):
    assert roi.plane == (expected["c"], expected["z"], expected["t"])
    assert roi.is_ellipse == (expected["kind"] == "Ellipse")
    left, top, right, bottom = roi.shape.bounds
    assert [left, top, right - left, bottom - top] == pytest.approx(expected["bounds"], abs=0.01)
    assert roi.shape.area == pytest.approx(expected["area"], rel=1e-3)


def test_there_are_fixtures_of_six_versions():
    assert (len(VERSIONS), len(FILES)) == (6, 36)


@each_file
def test_a_file_is_emitted_again_byte_for_byte(path):
    content = path.read_bytes()
    assert splice(scan(content), scan(MAGIC), np.empty(0)).tobytes() == content


@each_file
def test_a_file_reads_to_qupaths_own_answers(path):
    expected = json.loads((path.parents[2] / "expected" / f"{path.parent.name}.objects.json").read_bytes())["objects"]
    hierarchy = DataFile(path.read_bytes()).image_data().hierarchy
    assert [None if parent < 0 else parent for parent in hierarchy.parents] == [item["parent"] for item in expected]
    for row, wanted in enumerate(expected):
        item = hierarchy.describe(row)
        assert JAVA_CLASSES[item.kind].endswith(f".{wanted['javaClass']}")
        assert (item.id, item.name, item.metadata) == (wanted.get("id"), wanted["name"], wanted["metadata"])
        assert item.class_name == hierarchy.class_names[hierarchy.classes[row]] == (wanted["classification"] or "")
        assert (item.is_locked, item.is_missing) == (wanted["locked"], wanted.get("missing", False))
        assert item.measurements == pytest.approx(
            {name: float(value) for name, value in wanted["measurements"].items()}, nan_ok=True
        )
        assert hierarchy.has_other_measurements[row] == bool(item.measurements)
        assert_roi(item.roi, wanted["roi"])
        if wanted.get("nucleus"):
            assert_roi(item.nucleus, wanted["nucleus"])


def test_legacy_area_outlines_keep_their_holes():
    fields = (("c", "I"), ("t", "I"), ("z", "I"), ("x", "[[F"), ("y", "[[F"))
    xs, ys = (
        [np.array(ring, np.float32) for ring in axis]
        for axis in ([[2, 2, 4, 4], [0, 9, 9, 0]], [[2, 4, 4, 2], [0, 0, 9, 9]])
    )
    content = stream_of(New(JavaClass("qupath.lib.roi.AreaROI$SerializationProxy", fields=fields), [-1, 0, 0, xs, ys]))
    assert read_roi(Reader(scan(content)).top_level()[0].value).shape.area == 77


@pytest.mark.parametrize("version", VERSIONS)
def test_removing_any_object_leaves_the_others_whole(version):
    """Whichever object defined a class or a shared name, those after it still need that."""
    file = DataFile((FIXTURES / version / "data" / "2" / "data.qpdata").read_bytes())
    hierarchy = file.image_data().hierarchy
    before = [repr(hierarchy.describe(row)) for row in range(len(file))]
    nothing = Detections(*np.empty((4, 0), int), {})
    for row in set(range(len(file))) - set(hierarchy.parents):
        changed = DataFile(file.changed(Changes(np.array([row]), nothing, "é" * 70_000), []).tobytes())
        assert [repr(changed.describe(row)) for row in range(len(changed))] == before[:row] + before[row + 1 :]
        assert changed.image_data().ledger == "é" * 70_000


@given(st.recursive(st.none() | st.text(), lambda inner: st.lists(inner, max_size=4)))
def test_what_is_composed_reads_back(value):
    assert plain(Reader(scan(stream_of(value, "end"))).top_level()[0].value) == value


def test_keys_never_change_between_releases():
    hashes, centres, areas = summarise(Outlines.of(np.array([[[0, 0], [4, 0], [4, 2.5], [0, 2.5]]])))
    assert (centres.tolist(), areas.tolist()) == ([[2, 1.25]], [10])
    ids = ids_of(keys_of(hashes, 2))
    assert ids.tobytes() == b"415701c0-0001-8000-b4b8-1c5d8d2bd0fb"
    assert keys_in(ids) == keys_of(hashes, 2)


def test_a_file_cut_anywhere_is_an_error():
    content = (FIXTURES / "v0.7.0" / "data" / "3" / "data.qpdata").read_bytes()
    for length in range(len(content)):
        with pytest.raises(SlideError, match="damaged or only half saved"):
            DataFile(content[:length])


def test_an_unknown_version_names_the_way_out():
    with pytest.raises(SlideError, match=r"version 4.*--via paquo"):
        DataFile(FILES[-1].read_bytes().replace(b"file version 3", b"file version 4"))


def test_depth_and_sizes_are_bounded():
    one_element = stream_of([None])[:-1]
    with pytest.raises(StreamError, match="too deeply"):
        scan(one_element + b"uq\0~\0\0\0\0\0\1" * 100_000 + b"p")
    for claim in (one_element[:-4] + b"\x7f\xff\xff\xff", MAGIC + b"\x7c" + b"\x7f" * 8, MAGIC + b"\x7d" + b"\xff" * 4):
        with pytest.raises(StreamError, match="ends in the middle"):
            scan(claim)
    own_parent = stream_of(INTEGER)[: stream_of(INTEGER).index(b"xr") + 1] + b"q\0~\0\0"
    with pytest.raises(StreamError, match="class"):
        scan(own_parent)
    assert len(scan(stream_of(OBJECTS, *[""] * 5000)).tokens) == 5001


def test_a_class_in_a_stream_is_only_a_name():
    [item] = Reader(
        scan(stream_of(New(JavaClass("os.system", fields=(("command", "Ljava/lang/String;"),)), ["exit"])))
    ).top_level()
    assert (type(item.value), item.value.class_name, item.value["command"]) == (Instance, "os.system", "exit")


def mutated(rng, content):
    data = bytearray(content)
    references = [index for index in range(len(data) - 4) if data[index : index + 3] == b"q\0~"]
    for _ in range(rng.integers(1, 4)):
        at, other = rng.integers(4, len(data) - 8, 2)
        kind = rng.integers(5)
        if kind == 0:
            data[at] = rng.integers(256)
        elif kind == 1:
            data[at] = rng.integers(0x70, 0x7F)
        elif kind == 2:
            data[at:at] = data[other : other + rng.integers(1, 60)]
        else:
            # A reference to the wrong kind of thing is still a valid stream, and reaches the layers above.
            data[min(rng.choice(references) + 4, len(data) - 1)] = rng.integers(256)
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_files_are_refused_or_read_and_rewritten_whole(seed):
    rng = np.random.default_rng(seed)
    one = Detections(
        np.array([-1]),
        np.array([1 << 63], np.uint64),
        np.array([[[0, 0], [4, 0], [4, 4.0]]]),
        np.array([1]),
        {"dab": np.ones(1)},
    )
    read = 0
    for _ in range(500):
        content = mutated(rng, FILES[rng.integers(len(FILES))].read_bytes())
        with contextlib.suppress(SlideError):
            file = DataFile(content)
            hierarchy = file.image_data().hierarchy
            shapes = [hierarchy.describe(row).roi.shape for row in range(len(file))]
            assert all(math.isfinite(length) for length in shapely.length(shapes))
            changed = file.changed(Changes(np.empty(0, int), one, "ledger"), [0] * 4).tobytes()
            scan(changed)
            assert len(DataFile(changed)) == len(file) + 1
            read += 1
    assert 50 < read < 450
