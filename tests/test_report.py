import shutil

import numpy as np
import pytest
import shapely
from playwright.sync_api import sync_playwright

from histolink import runs
from histolink.cli import main
from histolink.slides.synthetic import ringed_cells
from support import feature, save_field, save_regions

MARKUP = '=1+1<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def page(need):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    need(program, "Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_context(offline=True).new_page()


def test_the_demo_report_shows_everything_without_a_network(page, tmp_path):
    assert main(["demo", "-o", str(tmp_path)]) == main(["demo", "-o", str(tmp_path)]) == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
    slide = page.locator("section", has_text="synthetic_ER.tif")
    assert slide.get_by_alt_text("Positivity heat map").is_visible()
    assert slide.get_by_alt_text("Sample field with outlines").count() == 3
    assert "0.025" in slide.locator("svg").text_content()
    assert "4 + 1 = 5" in slide.locator("tr.all").inner_text()


def test_names_stay_text_in_the_page_and_the_spreadsheet(page, field, tmp_path, prelabel):
    rois = save_regions(tmp_path / "a.geojson", feature(shapely.box(0, 0, 200, 200), MARKUP, "<b>bold"))
    (tmp_path / "t.csv").write_text("slide,patient\nfield,@<script>")
    result = prelabel(field, "--marker", "er", "--rois", rois, "--slides-table", tmp_path / "t.csv")
    assert (result.rows[0]["region"], result.rows[0]["patient"]) == (f"'{MARKUP}", "'@<script>")
    page.goto((result.folder / "report.html").as_uri())
    assert page.title() == "histolink report"
    assert all(text in page.inner_text("body") for text in (MARKUP, "<b>bold", "@<script>"))


def test_a_large_batch_links_to_each_slides_own_report(page, mixed, tmp_path, prelabel, monkeypatch):
    monkeypatch.setattr(runs, "MOST_SLIDES_IN_DETAIL", 1)
    slides = [save_field(tmp_path / name, mixed.pixels()) for name in ("a.png", "b #2 50%.png")]
    page.goto((prelabel(*slides).folder / "report.html").as_uri())
    page.get_by_role("link", name="b #2 50%.png").click()
    assert page.locator("h2").first.inner_text() == "b #2 50%.png"


def test_her2_and_lymphocytes_have_their_own_figures(page, tmp_path, prelabel):
    centres = np.mgrid[50:560:84, 50:560:84].reshape(2, -1).T + 0.0
    for name, radii in (("a_HER2.png", (4, 8)), ("b_CD8.png", (2.8, 3.5))):
        drawn = ringed_cells((604, 604), 0.25, centres, 1, np.resize([0, 0.4, 1.2], 49), radii)
        save_field(tmp_path / "slides" / name, drawn.pixels(), 0.25)
    page.goto((prelabel(tmp_path / "slides").folder / "report.html").as_uri())
    her2, lymphocytes = (page.locator("section", has_text=name) for name in ("a_HER2.png", "b_CD8.png"))
    assert "HER2-positive" in her2.locator("tr.all").inner_text()
    assert her2.get_by_label("Membrane intensity against completeness").locator("circle").count() >= 3
    assert her2.locator(".examples b").all_inner_texts() == ["0", "2+", "3+"]
    assert lymphocytes.get_by_alt_text("Density map").is_visible()
    assert "not the percentage of stromal TILs" in lymphocytes.inner_text()
