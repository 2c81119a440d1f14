"""Calibrates on BCData's first four images through the command line, and measures percent positive on the others."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common import histolink, parser
from histolink.agreement.cells import MISSED, Notes, pair_fields
from histolink.agreement.continuous import icc_2_1
from histolink.agreement.software import Software
from histolink.dataset import Field, read_dataset

FITTED = 4


def first_images(source: Path, folder: Path) -> Path:
    shutil.copytree(source / "images", folder / "images", copy_function=shutil.copyfile)
    shutil.copytree(source / "labels", folder / "labels", copy_function=shutil.copyfile)
    lines = (source / "manifest.csv").read_bytes().splitlines(keepends=True)
    (folder / "manifest.csv").write_bytes(b"".join(lines[: 1 + FITTED]))
    return folder


def measure(name: str, fields: Sequence[Field], profile: str | Path, out: Path) -> None:
    [mpp] = {field.mpp for field in fields}
    images = (field.image_path for field in fields)
    histolink("prelabel", *images, "-o", out, "--mpp", mpp, "--marker", "ki67", "--profile", profile, "-q")
    shares = []
    for pairing in pair_fields(Software(out), fields, Notes()):
        found, truth = pairing.partners != MISSED, pairing.labels == "positive"
        shares.append([(pairing.cells.classes[pairing.partners[found]] > 0).mean(), truth[found].mean(), truth.mean()])
    ours, *references = 100 * np.transpose(shares)
    print(f"{name}, percent positive among the marked cells found in {len(ours)} other images:")
    for label, reference in zip(("their own marks", "all marks"), references, strict=True):
        error = ours - reference
        print(
            f"  against {label}: mean error {abs(error).mean():.1f} points (bias {error.mean():+.1f}), "
            f"ICC(2,1) {icc_2_1(ours, reference):.3f}"
        )


def main() -> None:
    source = parser(__doc__).parse_args().data / "bcdata_ki67_points"
    others = read_dataset(source)[FITTED:]
    with tempfile.TemporaryDirectory() as scratch:
        profile = Path(scratch, "lab.toml")
        histolink("calibrate", first_images(source, Path(scratch, "four")), "-o", profile, "--marker", "ki67")
        print(profile.read_text(encoding="utf-8"))
        measure("Before", others, "default", Path(scratch, "before"))
        measure("After", others, profile, Path(scratch, "after"))


if __name__ == "__main__":
    main()
