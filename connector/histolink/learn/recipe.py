"""What the shipped weights are trained on. `python -m histolink.learn DATA -o MODEL` runs it."""

from pathlib import Path

from histolink.dataset import read_dataset
from histolink.learn.crops import Example

STEPS = 20_000


def training_examples(data: Path) -> list[Example]:
    """The fields that may train shipped weights. No development or test set is read here."""
    # This copy of MoNuSeg's training labels lies half a pixel up and left of the nuclei.
    examples = [
        Example.of(field, is_he=True, weight=1 if field.mpp < 0.4 else 0.15, label_shift=0.5)
        for field in read_dataset(data / "monuseg")
        if field.split == "train"
    ]
    examples += [
        Example.of(field, is_he=True, weight=2) for field in read_dataset(data / "tnbc") if field.group <= "patient08"
    ]
    examples += [Example.of(field, is_he=True, weight=3) for field in read_dataset(data / "pannuke_breast")]
    examples += [
        Example.of(field, is_he=False, weight=2.5)
        for field in read_dataset(data / "deepliif_ki67")
        if field.split == "train"
    ]
    return examples
