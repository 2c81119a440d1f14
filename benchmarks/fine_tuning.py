"""Fine-tunes the built-in model on ten EpCAM tiles with the default settings, and judges it on other cores."""

import tempfile
from pathlib import Path

from common import histolink, parser, read_csv, subset
from histolink.dataset import read_dataset


def main() -> None:
    data = parser(__doc__).parse_args().data
    fields = read_dataset(data / "breast_epcam_ihc")
    cores = {field.group for field in fields[:10]}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        usage = histolink("train", subset(fields[:10], work / "ten"), "-o", work / "tuned")
        others = subset([field for field in fields if field.group not in cores], work / "other cores")
        models = "--engine", "builtin", "--model", work / "tuned"
        histolink("evaluate", others, data / "glioma_ki67", "-o", work / "evaluation", *models)
        print(f"train: {usage.seconds:.0f} s")
        for row in read_csv(work / "evaluation" / "summary.csv"):
            print(f"{row['dataset']} ({row['images']} images), {row['model']}: pooled F1 {row['instance_f1_pooled']}")


if __name__ == "__main__":
    main()
