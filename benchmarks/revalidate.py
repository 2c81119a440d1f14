"""Flips 5% of the real positive and negative labels, and sees how many the default panel finds. Needs cleanlab."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score

from common import histolink, parser, read_csv
from histolink.dataset import read_dataset
from histolink.results.files import csv_bytes

_SETS = ("glioma_ki67", "deepliif_ki67", "bcdata_ki67_points")
_OTHER = {"positive": "negative", "negative": "positive"}


def flipped_dataset(data: Path, folder: Path, seed: int, copies: int = 1) -> set[tuple[str, str]]:
    """Returns the name and id of each flipped label. No test field is taken."""
    for part in ("images", "labels", "classes"):
        (folder / part).mkdir(parents=True)
    rng, flips, manifest = np.random.default_rng(seed), set(), []
    fields = [
        field for name in _SETS for field in read_dataset(data / name) if (name, field.split) != (_SETS[1], "test")
    ]
    for copy, field in ((copy, field) for copy in range(copies) for field in fields):
        name, outlines = f"{field.name}-{copy}", field.folder / "labels" / f"{field.name}.png"
        part = "classes" if outlines.exists() else "labels"
        rows = read_csv(field.folder / part / f"{field.name}.csv")
        for number, row in enumerate(rows, 1):
            if rng.random() < 0.05:
                row["class"] = _OTHER[row["class"]]
                flips.add((name, row.get("id", str(number))))
        (folder / part / f"{name}.csv").write_bytes(csv_bytes(list(rows[0]), rows))
        shutil.copyfile(field.image_path, folder / "images" / f"{name}{field.image_path.suffix}")
        if outlines.exists():
            shutil.copyfile(outlines, folder / "labels" / f"{name}.png")
        # BCData does not say which fields share a patient.
        manifest.append(
            {"name": name, "group": field.name if field.group == "unknown" else field.group, "mpp": field.mpp}
        )
    (folder / "manifest.csv").write_bytes(csv_bytes(list(manifest[0]), manifest))
    return flips


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    command.add_argument("--copies", type=int, default=1, help="of each field, to time a larger set")
    arguments = command.parse_args()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            flips = flipped_dataset(arguments.data, work / "data", seed, arguments.copies)
            usage = histolink("revalidate", work / "data", "-o", work / "out", "-q")
            votes, shares = (read_csv(work / "out" / f"{name}.csv") for name in ("votes", "probabilities"))
        is_flip = np.array([(row["name"], row["id"]) in flips for row in votes])
        flagged, labels = (
            np.array([row[name] == yes for row in votes]) for name, yes in (("flagged", "True"), ("label", "positive"))
        )
        ours = average_precision_score(is_flip, [float(row["doubt"]) for row in votes])
        print(
            f"seed {seed}: {len(votes):,} nuclei in {usage.seconds:.0f} s and {usage.peak_gb:.1f} GB; found "
            f"{flagged[is_flip].mean():.1%} of {is_flip.sum()} flips, flagging {flagged.mean():.1%}; "
            f"average precision {ours:.3f}"
        )
        for model in (name.removesuffix(": positive") for name in shares[0] if name.endswith(": positive")):
            positive = np.array([float(row[f"{model}: positive"]) for row in shares])
            quality = get_label_quality_scores(labels.astype(int), np.column_stack([1 - positive, positive]))
            print(f"  cleanlab on {model}: {average_precision_score(is_flip, -quality):.3f}")


if __name__ == "__main__":
    main()
