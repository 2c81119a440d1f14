"""HER2 and lymphocytes on the real development patches, and on drawn cells, through the command line."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from pyarrow import parquet
from scipy.stats import spearmanr

from common import histolink, parser, read_csv
from histolink.agreement.matching import match_points
from histolink.slides.synthetic import ringed_cells


def labelled_rows(folder: Path, marker: str, out: Path, options: list[str]) -> list[dict[str, str]]:
    manifest = read_csv(folder / "manifest.csv")
    histolink("prelabel", folder / "images", "-o", out, "--marker", marker, "--mpp", manifest[0]["mpp"], "-q", *options)
    scores = {row["slide"]: row for row in read_csv(out / "scores.csv") if row["region"] == "all"}
    return [row | scores[row["name"]] for row in manifest]


def her2(rows: list[dict[str, str]]) -> None:
    for label in sorted({row["label"] for row in rows}):
        print(f"HER2 {label}: scored", *(row["her2_score"] for row in rows if row["label"] == label))
    errors = np.array([int(row["her2_score"][0]) - int(row["label"][0]) for row in rows])
    print(f"HER2: {np.sum(errors == 0)} of {len(rows)} exact, {np.sum(abs(errors) > 1)} two or more classes off")


def lymphocytes(rows: list[dict[str, str]]) -> None:
    found, true = (np.array([int(row[name]) for row in rows]) for name in ("lymphocytes", "label"))
    origins = np.array([row["origin"] for row in rows])
    for name, own in {"all": origins != "", **{name: origins == name for name in sorted(set(origins))}}.items():
        error, rank = abs(found - true)[own].mean(), spearmanr(found[own], true[own])[0]
        print(f"LYSTO, {name} ({own.sum()}): mean error {error:.2f}, Spearman {rank:.3f}")
    print(f"LYSTO, count 0 ({np.sum(true == 0)}): {found[true == 0].mean():.2f} found on average")


def drawn(work: Path, options: list[str]) -> None:
    centres = np.mgrid[60:1100:84, 60:1100:84].reshape(2, -1).T + 0.0
    shares = np.resize(np.linspace(0, 1, 11), len(centres))
    errors = []
    for dab, cytoplasm in ((0.15, 0), (0.4, 0), (0.4, 0.15), (1.2, 0), (1.2, 0.4)):
        pixels = ringed_cells((1130, 1130), 0.25, centres, shares, dab, cytoplasm=cytoplasm).pixels()
        Image.fromarray(pixels).save(path := work / f"drawn {dab} {cytoplasm}.png")
        histolink("prelabel", path, "-o", work / "drawn", "--marker", "her2", "--mpp", 0.25, "-q", *options)
        cells = parquet.read_table(work / "drawn" / path.name / "cells.parquet")
        matching = match_points(np.column_stack([cells["x"], cells["y"]]), centres, 16)
        errors += abs(cells["completeness"].to_numpy()[matching.found] - shares[matching.reference]).tolist()
    print(
        f"drawn cells: {len(errors)} of {5 * len(centres)} found; completeness is off by {np.mean(errors):.3f} "
        f"on average and {max(errors):.3f} at most, and within 0.05 for {np.mean(np.array(errors) <= 0.05):.1%}"
    )


def main() -> None:
    arguments, options = parser(f"{__doc__} Further options go to histolink prelabel.").parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        drawn(Path(scratch), options)
        her2(labelled_rows(arguments.data / "her2_warwick", "her2", Path(scratch, "her2"), options))
        lymphocytes(labelled_rows(arguments.data / "lysto", "til", Path(scratch, "til"), options))


if __name__ == "__main__":
    main()
