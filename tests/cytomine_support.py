"""Fixtures and helpers that the Cytomine tests share."""

import itertools
from collections import Counter

import numpy as np
import pytest
import shapely
import tifffile

from fake_cytomine import CURRENT, GENERATIONS, Cytomine, serve
from histolink.agreement.matching import match_points
from histolink.cli import main
from histolink.platforms.cytomine import transport
from support import Result, feature, save_regions, tissue

ROI = shapely.Polygon([(620, 90), (1180, 60), (1150, 520), (700, 470)])
"""Off centre, and not the same upside down."""
SECOND = shapely.box(0, 600, 420, 1000)
"""On the image's edge, where the server clips."""
every_generation = pytest.mark.parametrize("generation", GENERATIONS)


@pytest.fixture(scope="session")
def scan():
    """300 x 250 µm at 0.25 µm per pixel, with nuclei cut by its edges."""
    return tissue(np.ones((1060, 1260), bool), mpp=0.25).pixels()[30:1030, 30:1230].copy()


@pytest.fixture
def generation():
    return CURRENT


@pytest.fixture
def site(generation, scan, monkeypatch, tmp_path):
    """A project with one ER image and one region on it. The environment logs in as `bot`."""
    monkeypatch.setattr(transport, "FIRST_WAIT", 0.002)
    with serve(Cytomine(generation)) as site:
        site.image = site.add_image("case_ER.svs", scan, 0.25)
        site.roi = site.draw(site.image, ROI)
        for name, value in (
            ("HOST", site.host),
            ("PUBLIC_KEY", site.bot["publicKey"]),
            ("PRIVATE_KEY", site.bot["privateKey"]),
        ):
            monkeypatch.setenv(f"CYTOMINE_{name}", value)
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
        yield site


@pytest.fixture
def cytomine(site, tmp_path, capsys):
    """Runs an action on the project, by default as if on a machine that has never seen it."""
    numbers = itertools.count()

    def run(action, *arguments, out=None, status=0):
        out = out or tmp_path / f"machine{next(numbers)}"
        output = ["-o", out] * (action != "check")
        found = main(["cytomine", action, *map(str, ["--project", site.project["id"], *output, *arguments])])
        result = Result(out, found, *capsys.readouterr())
        assert status in (None, found), result.err
        return result

    return run


@pytest.fixture
def local(scan, tmp_path, prelabel):
    """The outlines that `prelabel` finds in the region, on the same pixels in a file."""
    tifffile.imwrite(tmp_path / "local.tif", scan, tile=(256, 256), resolution=(4e4, 4e4), resolutionunit="centimeter")
    result = prelabel(
        tmp_path / "local.tif", "--marker", "er", "--rois", save_regions(tmp_path / "roi.geojson", feature(ROI))
    )
    return shapely.from_wkb(result.cells["geometry"])


def nuclei(site):
    """The annotations that no person drew."""
    return [
        item
        for item in list(site.annotations.values())
        if item["user"] not in (site.ann["id"], site.ben["id"], site.cat["id"])
    ]


def centres_of(shapes):
    return shapely.get_coordinates(shapely.centroid(np.array(shapes, object)))


def assert_on_the_nuclei(shapes, expected):
    """The overview comes by another route, so the white, and with it a faint nucleus or two, may differ."""
    matching = match_points(centres_of(shapes), centres_of(expected), 0.5)
    assert matching.f1 >= 0.97
    assert np.median(shapely.hausdorff_distance(np.array(shapes)[matching.found], expected[matching.reference])) < 0.5


def state(site):
    """Our nuclei as a multiset, so that a duplicate shows."""
    return Counter(
        (shapely.normalize(site.shape(item)).wkt, *(site.terms[term]["name"] for term, _ in item["given"]))
        for item in nuclei(site)
    )


def counts(row):
    return Counter({name.title(): int(row[name]) for name in ("negative", "weak", "moderate", "strong")})


def official_client_install(release):
    """pip's arguments. Its releases pin Python and our own dependencies to older ones than they need."""
    packages = f"cytomine-python-client=={release}", "cachecontrol", "future", "msgpack", "requests-toolbelt"
    return "--no-deps", "--ignore-requires-python", *packages
