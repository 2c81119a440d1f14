"""The files of a revalidation folder that a review reads."""

import json
from pathlib import Path
from typing import Any

from histolink.errors import InputError, check_format
from histolink.results.files import FORMAT_VERSION

SUMMARY, EVIDENCE = "revalidation.json", "evidence.npz"


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary: dict[str, Any] = json.loads((folder / SUMMARY).read_bytes())
        check_format(summary, FORMAT_VERSION)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} cannot be read: {error}") from error
    return summary
