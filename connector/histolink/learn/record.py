"""`training.json`: how far a training run has come, and what its model has seen."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from histolink.errors import check_format
from histolink.results.files import write_json
from histolink.segment.model_folder import FORMAT_VERSION, loading

RECORD = "training.json"


def group_digest(group: str) -> str:
    """Models get passed around, so they do not list patients by name."""
    return hashlib.sha256(f"histolink group {group}".encode()).hexdigest()[:16]


@dataclass
class Record:
    inputs: str = ""
    """The fingerprint of data, starting model and settings. A run carries on only where it is the same."""
    groups_seen: list[str] = field(default_factory=list)
    """Digests of the groups that taught this model or its ancestors, or chose their checkpoints."""
    steps: int = 0
    seconds: float = 0.0
    losses: list[list[float]] = field(default_factory=list)
    """Minutes and mean loss."""
    checks: list[dict[str, float]] = field(default_factory=list)
    """Figures on fields that do not teach, with `steps` and `minutes`."""
    best_steps: int | None = None
    verdict: dict[str, Any] | None = None
    """Set once the model in the folder is the outcome of all the steps."""

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, asdict(self))


def read_record(folder: Path) -> Record | None:
    if not (folder / RECORD).is_file():
        return None
    with loading(folder):
        stored = json.loads((folder / RECORD).read_bytes())
        check_format(stored, FORMAT_VERSION)
        stored["groups_seen"] = [str(digest) for digest in stored["groups_seen"]]
        return Record(**{name: stored[name] for name in asdict(Record())})


def groups_seen(model: Path) -> set[str]:
    return set((read_record(model) or Record()).groups_seen)


def carry_over(model: Path, copy: Path) -> None:
    """A converted model has seen what its source has."""
    if seen := groups_seen(model):
        Record(groups_seen=sorted(seen)).write(copy)
