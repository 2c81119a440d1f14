"""A result's record leads back to the pixels that were analysed, and to no others."""

import shutil

import numpy as np
import pytest
import shapely

import histolink
from fake_cytomine import CURRENT, Cytomine, serve
from histolink import SlideError
from histolink.platforms.sources import open_source, platform_names
from histolink.results.folder import ResultFolder
from histolink.slides.slide import Box
from pathologist import BIO_FORMATS, builder, make_project
from support import save_field

WINDOW = Box(100, 50, 164, 90)


def record_in(folder):
    [record] = ResultFolder(folder).finished_records().values()
    return record


def assert_shows(record, pixels, **options):
    with open_source(record, **options) as slide:
        assert np.array_equal(slide.levels[0].read(WINDOW)[..., :3], pixels[50:90, 100:164])
        assert slide.mpp == tuple(record["mpp"])


def assert_refused(record, cause, **options):
    with pytest.raises(SlideError, match=cause), open_source(record, **options):
        pass


def test_a_file_is_known_by_its_content(field, mixed, prelabel, tmp_path):
    record, moved = record_in(prelabel(field, "--mpp", 0.48).folder), tmp_path / "moved"
    assert platform_names(record) == ("field.png", "")
    assert_shows(record, mixed.pixels())
    save_field(moved / "a" / field.name, mixed.pixels()[::-1])
    kept = field.rename(tmp_path / "kept")
    assert_refused(record, "is not at")
    assert_refused(record, "not the file that was analysed", slides=moved)
    shutil.copy(moved / "a" / field.name, field)
    assert_refused(record, "not the file that was analysed")
    kept.rename(moved / field.name)
    assert_shows(record, mixed.pixels(), slides=[moved])


def test_a_qupath_entry(field, mixed, tmp_path):
    person = make_project(tmp_path / "project", builder(field, (512, 512), provider=BIO_FORMATS))
    person.draw("box", shapely.box(40, 40, 200, 200))
    record = record_in(histolink.qupath_sync(person.project).output)
    assert platform_names(record) == ("field.png", "1")
    assert_shows(record, mixed.pixels())
    assert_refused(record | {"content_mark": "another project's"}, "no longer has the image")
    shutil.rmtree(person.project)
    assert_refused(record, "not a QuPath project")


def test_a_cytomine_image_is_asked_only_of_its_own_host(site, cytomine, scan, monkeypatch):
    record = record_in(cytomine("sync", "--push", "scores").folder)
    assert platform_names(record) == ("case_ER.svs", str(site.image["id"]))
    assert_shows(record, scan)
    site.log.clear()
    with serve(Cytomine(CURRENT)) as other:
        assert_refused(record | {"source": record["source"].replace(site.host, other.host)}, "credentials are for")
        assert not (other.log or site.log)
    site.image["width"] += 1
    assert_refused(record, "size is no longer")
    monkeypatch.setenv("CYTOMINE_PRIVATE_KEY", "wrong")
    assert_refused(record, "does not accept the keys")
