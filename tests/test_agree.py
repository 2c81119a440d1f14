"""`agree` on tables as people keep them."""

import csv
import json
import shutil

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

import histolink
from cytomine_support import nuclei
from histolink.agreement import measures
from histolink.cli import main
from support import save_field, tissue


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Slides 001_ER to 003_ER and 001_Ki67, of the same pixels."""
    folder = tmp_path_factory.mktemp("agree")
    pixels = tissue(np.ones((400, 400), bool)).pixels()
    slides = [save_field(folder / f"{name}.png", pixels) for name in ("001_ER", "002_ER", "003_ER", "001_Ki67")]
    run = histolink.prelabel(slides, folder / "results")
    return run.output, next(row for row in run.scores if row["marker"] == "er")


@pytest.fixture
def agree(tmp_path, capsys):
    """The statistics, or with a `status` the message."""

    def run(table, *before, options=(), status=0):
        if isinstance(table, str):
            (tmp_path / "table.csv").write_text(table, encoding="utf-8")
            table = tmp_path / "table.csv"
        found = main(["agree", *map(str, (*before, table, *options, "-o", tmp_path / "out"))])
        error = capsys.readouterr().err
        assert found == status, error
        return error if status else json.loads((tmp_path / "out" / "agreement.json").read_text())

    return run


def cases(folder):
    with (folder / "out" / "cases.csv").open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def values(found):
    return [(own["score"], own["software"].get("confusion"), own["readers"].get("icc_2_1")) for own in found["scores"]]


@pytest.mark.parametrize(
    "table",
    [
        "slide,Ann,Ben\n001_ER.png,8,7\n002_ER.png,2,0\n003_ER.png,6,\nMean,5.3,3.5\n",
        "Slide scores, 2026\n\nSLIDE ID;Allred (Ann);Ben Allred Score;Comment\n"
        "1_er;8/8;7,0;ok\n;;;\n02_ER.svs;2;NEG;\n003_er;6;n/a;\n",
        "Case\tPathologist\tER Allred\n1\tAnn\t8\n001\tBen\t7\n2\tann.\t2\n2\tBen\t0\n3\tAnn\t6\n",
        "slide,reader,score,value\n001_ER,Ann,Allred,8\n001_ER,Ben,term,Allred 7\n"
        "002_ER,Ann,allred,2\n002_ER,Ben,allred,0\n003_ER,Ann,allred,6\n003_ER,Ann,term,Tumor\n",
    ],
)
def test_every_layout_gives_the_same(table, results, agree):
    long = "slide,reader,allred\n001_ER.png,Ann,8\n001_ER.png,Ben,7\n"
    long += "002_ER.png,Ann,2\n002_ER.png,Ben,0\n003_ER.png,Ann,6\n"
    assert values(agree(table, results[0])) == values(agree(long, results[0]))


def test_our_own_scores_agree_with_themselves(results, agree):
    folder, row = results
    found = agree(
        "case,ER Allred,ER %,ER status\n"
        f"1,{row['allred_proportion']}+{row['allred_intensity']},{row['percent_positive']},Pos.\n",
        folder,
    )
    assert [own["score"] for own in found["scores"]] == [*list(measures.MEASURES)[:4], "status"]
    assert [own["software"].get("exact", own["software"].get("bias"))["value"] for own in found["scores"]] == [
        1,
        1,
        1,
        0,
        1,
    ]


def test_markers_are_not_pooled(results, agree):
    found = agree("case,ER %,Ki-67\n1,70,20\n2,80,\n", results[0])
    assert [(own["marker"], own["software"]["cases"]) for own in found["scores"]] == [("er", 2), ("ki67", 1)]


def test_percentages_as_written_and_in_a_workbook(agree, tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["TILs and so on"],
        [],
        ["Case", "Ann", "Ben"],
        [7, 0.7, "<1%"],
        [8, "10-20%", "12,5 %"],
        [9, "neg", ">90"],
    ):
        book.active.append(row)
    book.active["B4"].number_format = "0%"
    book.create_sheet("PR").append(["Case", "Ann"])
    book.save(tmp_path / "scores.xlsx")
    notes = " ".join(agree(tmp_path / "scores.xlsx")["notes"])
    assert ("10-20% as 15" in notes, "and not: PR" in notes) == (True, True)
    assert sorted(row["readings"] for row in cases(tmp_path)) == [
        "Ann: 0; Ben: 95",
        "Ann: 15; Ben: 12.5",
        "Ann: 70; Ben: 0.5",
    ]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Case,ER % weak,ER % 2+,ER % negative,ER % positive,ER control\n1,20,30,10,90,pos\n", ["er 001_ER.png 90"]),
        ("Slide,Tumour %,% necrosis,Allred\n001_ER,40,5,8\n", ["er 001_ER.png 8"]),
        ("Case,ER Allred (0-8) Max,ER status (pos/neg)\n1,8,neg\n", ["er 001_ER.png 8", "er 001_ER.png negative"]),
        ("No,Patient,ER Allred\n1,003,8\n", ["er 003_ER.png 8"]),
        ("No.,Lab number,ER Allred\n1,003,8\n", ["er 003_ER.png 8"]),
        ("Case,ER status\n1,+\n2,-\n", ["er 001_ER.png positive", "er 002_ER.png negative"]),
        ("Case,Ki-67 index Dr Low,Ki-67 index Ben,Ki-67 final\n1,10,20,90\nMax,10,20,90\n", ["ki67 001_Ki67.png 15"]),
        (",ER %,,Ki-67,\nCase,Ann,Ben,Ann,Ben\n1,80,90,10,20\n", ["er 001_ER.png 85", "ki67 001_Ki67.png 15"]),
        ("Case,Read by,ER Allred\n1,Ann,6\n1,Ben,8\n1,Consensus,8\n", ["er 001_ER.png 7"]),
    ],
)
def test_only_readers_scores_enter_the_consensus(table, expected, results, agree, tmp_path):
    agree(table, results[0])
    assert sorted(f"{row['marker']} {row['case']} {row['consensus']}" for row in cases(tmp_path)) == expected


def test_her2(agree):
    found = agree("case,Ann,Ben\n1,0,1+\n2,2+,2\n3,3+,3 +\n4,3+,2+\n")
    assert (found["exact"]["value"], found["sensitivity"]["value"], found["confusion"]["classes"][2]) == (
        0.5,
        0.5,
        "2+",
    )


@pytest.mark.parametrize(
    ("heading", "value"),
    [
        *(("Allred", value) for value in ("1", "9", "5+0", "3+5", "5+3=7", "7.5", "high")),
        *(("percent", value) for value in ("101", "-5", ">10%", "20-10", "2026-10-20 00:00:00")),
        ("H-score", "301"),
        ("HER2", "4+"),
        ("status", "1"),
    ],
)
def test_an_impossible_score_is_refused_with_its_row(heading, value, agree, tmp_path):
    assert f"row 3: {value!r}" in agree(f"case,reader,{heading}\n\n1,Ann,{value}\n", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("slide,Ann\n001_ER,70\n002_ER,15\n", "--score"),
        ("slide,percent\n001_ER,0.7\n002_ER,0.15\n", "all 1 or less"),
        ("slide,allred\nother,7\n", "none of the slides"),
        ("slide,allred\n,7\n", "row 2"),
        ("slide,reader,allred\n001_ER,Ann,7\n002_ER,,7\n", "names no reader"),
        ("slide,allred,allred\n001_ER,7,8\n", "two columns"),
        ("slide,proportion,intensity,allred\n001_ER,5,3,7\n", "do not add up"),
        ("slide,allred\n001_ER,\n", "no scores"),
        ("a,b\n1,2\n", "no column named slide"),
    ],
)
def test_an_unclear_table_gets_a_message(table, cause, results, agree):
    assert cause in agree(table, results[0], status=2)


def test_unmatched_and_duplicate_slides_are_listed(results, agree):
    found = agree("slide,allred\n001_ER,7\n1_ER,7\n002_ER,3\n002_ER,4\nlost,5\n", results[0])
    notes = " ".join(found["notes"])
    for part in (
        "results (1): lost",
        "001_Ki67.png; 003_ER.png",
        "001_ER.png (rows 2 and 3)",
        "left out (1): 002_ER.png",
    ):
        assert part in notes
    assert found["cases"] == 1


def test_other_files_are_never_replaced(agree, tmp_path):
    table = "case,a,b\n1,1,2\n2,2,2\n"
    assert agree(table) == agree(table)
    (tmp_path / "out" / "mine.txt").write_text("notes")
    assert "would be lost" in agree(table, status=2)


def test_the_report_in_a_browser(results, agree, tmp_path, need):
    need(shutil.which("chromium"), "Chromium is not on PATH")
    agree("slide,reader,percent\n001_ER,<b id=x>,60\n002_ER,<b id=x>,0\n003_ER,=1+1,20\n002_ER,=1+1,0\n", results[0])
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((tmp_path / "out" / "report.html").as_uri())
        worst = page.locator(".cases tr").nth(1)
        assert ("002_ER.png" in worst.inner_text(), "the call differs" in worst.inner_text()) == (True, True)
        assert worst.locator("img").first.evaluate("image => image.naturalWidth") > 0
        assert (page.locator("#x").count(), page.locator("circle").count()) == (0, 6)
    assert "'=1+1: 20" in [row["readings"] for row in cases(tmp_path)]


def test_scores_and_labels_pulled_from_cytomine(site, cytomine, agree, tmp_path):
    folder = cytomine("sync").folder
    site._new("meta.Property", site.properties, domainIdent=site.roi["id"], key="Allred", value="1+1")
    found = agree(cytomine("pull").folder, folder)
    assert (found["exact"]["value"], found["scores"][0]["reader_names"]) == (0, ["ann"])
    assert not found["cells"] or found["cells"]["detection_recall"]["value"] is None
    assert f"/#/project/{site.project['id']}/image/{site.image['id']}" in (tmp_path / "out" / "report.html").read_text()
    for item, term in zip(nuclei(site), ("Weak", "Strong", "Strong"), strict=False):
        item["given"] += [(site.term("Weak"), site.ann["id"]), (site.term(term), site.ben["id"])]
    found = agree(cytomine("pull").folder)
    assert (found["cases"], found["exact"]["value"]) == (3, pytest.approx(1 / 3))


def test_scores_pulled_from_qupath(results, qupath, agree, tmp_path):
    qupath("create", results[0], "-o", tmp_path / "project")
    project = json.loads((file := tmp_path / "project" / "project.qpproj").read_text())
    for image in project["images"]:
        image["metadata"] = {"Allred": "2", "Reader": "Ann"} if "ER" in image["imageName"] else {}
    file.write_text(json.dumps(project))
    found = agree(qupath("pull", file, "-o", tmp_path / "pulled").folder, results[0])
    assert (found["cases"], found["exact"]["value"], found["scores"][0]["reader_names"]) == (3, 0, ["Ann"])


@settings(max_examples=300)
@given(st.sampled_from(list(measures.MEASURES)), st.text("0123456789+-/=()<>%., negto≥e", max_size=9))
def test_any_cell_is_a_possible_score_or_is_refused(measure, text):
    try:
        found = measures.parse(measure, measures.tidy(text) or "0")
    except ValueError as error:
        assert "convert" not in str(error)
    else:
        for name, value in found.items():
            known = measures.MEASURES[name]
            assert value in known.levels if known.levels else 0 <= value <= known.most
