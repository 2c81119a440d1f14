"""Times `histolink rescore` on a large slide, from the start of the process to its end."""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import histolink, read_csv


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("slide", type=Path, help="one with about a million nuclei; mosaic.py makes such slides")
    options.add_argument("--repeats", type=int, default=5)
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results, profile = Path(scratch, "results"), Path(scratch, "lab.toml")

        def rescore(weak: float, *more: str) -> float:
            profile.write_text(f"weak = {weak}\n", encoding="utf-8")
            usage = histolink("rescore", results, "--profile", profile, "-q", *more)
            print(f"weak = {weak:.3f} {' '.join(more)}: {usage.seconds:.2f} s, {usage.peak_gb:.2f} GB")
            return usage.seconds

        usage = histolink("prelabel", arguments.slide, "--marker", "ki67", "--all-tumour", "-o", results, "-q")
        print(f"prelabel: {int(read_csv(results / 'scores.csv')[-1]['cells']):,} nuclei in {usage.seconds:.1f} s")
        # Each run has another threshold, or it would find nothing to do. The first also checks the old GeoJSON.
        seconds = [rescore(0.03 + 0.02 * repeat / arguments.repeats) for repeat in range(arguments.repeats)]
        print(f"first {seconds[0]:.2f} s, median {statistics.median(seconds):.2f} s")
        rescore(0.02, "--geojson")


if __name__ == "__main__":
    main()
