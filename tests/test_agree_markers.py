"""`agree` for HER2 and lymphocytes, on drawn cells."""

import numpy as np
import pytest

import histolink
from histolink import InputError
from histolink.her2_score import LABELS
from histolink.slides.synthetic import ringed_cells
from support import save_dataset, save_field

CENTRES = np.mgrid[25:200:40, 25:200:40].reshape(2, -1).T + 0.0


def membranes(classes):
    classes = np.resize(classes, len(CENTRES))
    return ringed_cells(
        (210, 210), 0.5, CENTRES, np.array([0, 0.4, 1, 1])[classes], np.array([0, 0.4, 0.6, 1.5])[classes]
    )


def lymphocytes(count):
    return ringed_cells((210, 210), 0.5, CENTRES, 1, 0.9 * (np.arange(len(CENTRES)) < count), (3.3, 3.8))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """h0_HER2 to h3_HER2 have those scores; a_CD3, a_CD8 and b_CD8 have 12, 4 and 8 lymphocytes."""
    folder = tmp_path_factory.mktemp("markers")
    fields = {f"h{score}_HER2": membranes(score) for score in range(4)}
    fields |= {"a_CD3": lymphocytes(12), "a_CD8": lymphocytes(4), "b_CD8": lymphocytes(8)}
    slides = [save_field(folder / f"{name}.png", drawn.pixels()) for name, drawn in fields.items()]
    return histolink.prelabel(slides, folder / "results")


@pytest.fixture
def agree(results, tmp_path):
    def run(table, **options):
        (path := tmp_path / "table.csv").write_text(table, encoding="utf-8")
        return histolink.agree(results.output, path, output=tmp_path / "out", **options).statistics

    return run


@pytest.mark.parametrize(
    ("heading", "values", "score", "cases"),
    [
        ("HER2", "0|1|2|3", "her2_score", 4),
        ("HER2 IHC", "HER2-ultralow|1+ (HER2-low)|2+ (equivocal)|Positive (score 3+)", "her2_score", 4),
        ("HER2 score", "0+|IHC 1+|2+ ISH negative|+++", "her2_score", 4),
        ("HER2 status", "neg|HER2-negative|equivocal|positive", "her2_status", 4),
        ("HER2", "0|HER2-low|HER2 low|3+", "her2_category", 3),
        ("HER2 status", "negative|low|low|positive", "her2_category", 3),
    ],
)
def test_her2_as_readers_write_it(heading, values, score, cases, agree):
    rows = [f"h{row},{value},negative" for row, value in enumerate(values.split("|"))]
    [found] = agree("\n".join([f"case,{heading},HER2 FISH", *rows]))["scores"]
    assert (found["score"], found["software"]["cases"], found["software"]["exact"]["value"]) == (score, cases, 1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("case,HER2\nh1,HER2-low\nh2,2+", r"could be 1\+ or 2\+"),
        ("case,HER2\nh1,negative\nh2,2+", "could be 0 or"),
        ("case,HER2\nh1,1+ positive", "contradict"),
        ("case,HER2 status\nh1,1", "must be one of"),
        ("case,CD8\na,4.5", "whole number"),
        ('case,CD8/mm2\na,"1,200"', "thousands"),
        ("slide,Ann\na_CD8,10\nb_CD8,20", "give --score"),
        ("case,CD8 per HPF\na,4", "give --score"),
        ("name,group,mpp\na_CD8,a,0.5", "no label column"),
        *(
            (f"slide,{heading}\na_CD8,10{sign}\nb_CD8,20{sign}", "share of the stroma's area")
            for heading, sign in (
                ("sTILs", ""),
                ("TIL density", ""),
                ("CD8 %", ""),
                ("CD8", "%"),
                ("Stromal lymphocytes", ""),
            )
        ),
    ],
)
def test_what_could_mean_something_else_is_refused(table, message, agree):
    with pytest.raises(InputError, match=message):
        agree(table)


@pytest.mark.parametrize("heading", ["CD8", "count", "CD8+ cell count", "Lymphocytes", "TIL count"])
def test_counts(heading, agree):
    [found] = agree(f"slide,{heading}\na_CD8,5\nb_CD8,9")["scores"]
    assert (found["score"], found["software"]["bias"]["value"]) == ("lymphocytes", -1)


@pytest.mark.parametrize(
    "heading", ["CD8/mm2", "CD8+ (cells/mm²)", "CD8 density", "TILs per mm2", "lymphocytes_per_mm2"]
)
def test_densities(heading, agree, results):
    rows = {row["slide"]: row["lymphocytes_per_mm2"] for row in results.scores if "CD8" in row["slide"]}
    [found] = agree("\n".join([f"slide,{heading}", *(f"{key},{own + 10:.2f}" for key, own in rows.items())]))["scores"]
    assert (found["score"], found["reader_names"]) == ("lymphocytes_per_mm2", ["pathologist"])
    assert found["software"]["bias"]["value"] == pytest.approx(-10, abs=0.01)


def test_cd3_and_cd8_each_go_with_their_own_slide(agree):
    found = agree("case,CD3,CD8\na,12,4\nb,30,8")
    assert [(own["marker"], own["software"]["cases"], own["software"]["bias"]["value"]) for own in found["scores"]] == [
        ("cd3", 1, 0),
        ("cd8", 2, 0),
    ]


def test_a_manifest_or_its_folder_is_a_table(results, tmp_path):
    (tmp_path / "manifest.csv").write_text(
        "name,label,group,mpp,organ\na_CD8.png,4,a,0.5,colon\nb_CD8.png,8,b,0.5,breast\nh2_HER2.png,2+,c,0.5,breast"
    )
    for source in (tmp_path, tmp_path / "manifest.csv"):
        her2, til = histolink.agree(results.output, source, output=tmp_path / "out").statistics["scores"]
        assert (her2["software"]["exact"]["value"], til["software"]["bias"]["value"]) == (1, 0)


@pytest.mark.parametrize(
    ("marker", "drawn", "names", "classes"),
    [
        ("her2", membranes(range(4)), np.resize(LABELS, 25), list(LABELS)),
        ("til", lymphocytes(9), ["CD8+"] * 9 + ["Negative"] * 16, ["negative", "lymphocyte"]),
        ("til", lymphocytes(9), ["Lymphocyte"] * 9 + [""] * 16, ["lymphocyte"]),
    ],
)
@pytest.mark.parametrize("points", [False, True])
def test_cells_are_compared_in_their_markers_classes(marker, drawn, names, classes, points, tmp_path):
    folder = save_dataset(tmp_path / "set", [(drawn, names)], points=points)
    run = histolink.prelabel(folder / "images", tmp_path / "results", marker=marker)
    cells = histolink.agree(run.output, folder, output=tmp_path / "out").statistics["cells"]
    assert cells["confusion"]["classes"] == [*classes, "no nucleus"]
    assert np.trace(cells["confusion"]["counts"]) >= 0.9 * np.sum(cells["confusion"]["counts"])
