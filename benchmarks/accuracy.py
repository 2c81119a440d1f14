"""Detection and classification against public labels, through the command line with default settings."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely
from pyarrow import parquet

from common import histolink, parser, read_csv
from histolink.agreement.matching import Matching, match_outlines, match_points
from histolink.arrays import Array
from histolink.dataset import Field, read_dataset


def analyse(fields: Sequence[Field], marker: str, options: Sequence[str]) -> Iterator[tuple[Field, pa.Table]]:
    for mpp, same_size in groupby(sorted(fields, key=lambda field: field.mpp), lambda field: field.mpp):
        group = list(same_size)
        with tempfile.TemporaryDirectory() as out:
            histolink(
                "prelabel",
                *(field.image_path for field in group),
                "-o",
                out,
                "--mpp",
                mpp,
                "--marker",
                marker,
                "-q",
                *options,
            )
            for field in group:
                yield field, parquet.read_table(Path(out, field.image_path.name, "cells.parquet"))


def is_positive(cells: pa.Table) -> Array:
    return np.asarray(cells["class"].to_numpy() != "negative")


def outlines(name: str, fields: Sequence[Field], marker: str, options: Sequence[str]) -> None:
    matchings: list[Matching] = []
    called, matched_called, agreed = [], [], []
    for field, cells in analyse(fields, marker, options):
        matching = match_outlines(shapely.from_wkb(cells["geometry"].to_numpy()), field.instances())
        matchings.append(matching)
        called += list(is_positive(cells))
        matched_called += list(is_positive(cells)[matching.found])
        if marker != "none" and (path := field.folder / "classes" / f"{field.name}.csv").exists():
            truth = {int(row["id"]): row["class"] == "positive" for row in read_csv(path)}
            agreed += list(is_positive(cells)[matching.found] == [truth[label] for label in matching.reference])
    hits, found, labelled = np.sum([(len(m.found), m.found_total, m.reference_total) for m in matchings], axis=0)
    print(
        f"{name}: F1 {2 * hits / (found + labelled):.3f} (precision {hits / found:.3f}, recall {hits / labelled:.3f}; "
        f"mean over {len(fields)} images {np.mean([matching.f1 for matching in matchings]):.3f})"
    )
    if agreed:
        print(f"  positive or negative as labelled: {np.mean(agreed):.1%} of matched nuclei")
    elif marker != "none":
        print(f"  called positive: {np.mean(called):.2%} of all nuclei, {np.mean(matched_called):.2%} of matched ones")


def points(name: str, fields: Sequence[Field], options: Sequence[str]) -> None:
    hits = marked = 0
    errors = []
    for field, cells in analyse(fields, "ki67", options):
        rows = read_csv(field.folder / "labels" / f"{field.name}.csv")
        truth = np.array([row["class"] == "positive" for row in rows])
        places = np.array([[float(row["x"]), float(row["y"])] for row in rows]) + 0.5
        matching = match_points(np.column_stack([cells["x"], cells["y"]]), places, 4 / field.mpp)
        hits, marked = hits + len(matching.found), marked + len(rows)
        ours = is_positive(cells)
        among_found = ours[matching.found].mean()
        errors.append(
            [among_found - truth[matching.reference].mean(), among_found - truth.mean(), ours.mean() - truth.mean()]
        )
    print(f"{name}: {hits / marked:.3f} of marked cells found within 4 µm; error of percent positive, in points:")
    labels = (
        "marked cells found, against their own marks",
        "marked cells found, against all marks",
        "all nuclei, against all marks",
    )
    for label, error in zip(labels, 100 * np.transpose(errors), strict=True):
        print(f"  {label}: {abs(error).mean():.1f} (bias {error.mean():+.1f})")


def main() -> None:
    command = parser(f"{__doc__} Further options go to histolink prelabel.")
    command.add_argument(
        "--test", action="store_true", help="also measure the test sets; never choose anything by them"
    )
    arguments, options = command.parse_known_args()
    data = arguments.data
    outlines("glioma Ki-67 (development)", read_dataset(data / "glioma_ki67"), "ki67", options)
    outlines("EpCAM (development)", read_dataset(data / "breast_epcam_ihc"), "er", options)
    points("BCData (development)", read_dataset(data / "bcdata_ki67_points"), options)
    if arguments.test:
        outlines("MoNuSeg test", [f for f in read_dataset(data / "monuseg") if f.split == "test"], "none", options)
        outlines(
            "TNBC patients 09-11", [f for f in read_dataset(data / "tnbc") if f.group >= "patient09"], "none", options
        )
        outlines(
            "DeepLIIF test", [f for f in read_dataset(data / "deepliif_ki67") if f.split == "test"], "ki67", options
        )


if __name__ == "__main__":
    main()
