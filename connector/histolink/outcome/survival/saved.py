"""A fitted prognosis on disk: `prognosis.json` and `model.npz`, which hold text and numbers only."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from histolink.errors import InputError
from histolink.outcome.survival.curves import FOREST, MEMBERS, Fit, check_forest
from histolink.results.files import FORMAT_VERSION, write_json
from histolink.segment.model_folder import loading

SUMMARY, ARRAYS = "prognosis.json", "model.npz"


def save(folder: Path, fit: Fit, summary: dict[str, Any]) -> None:
    parts = {"encoder": fit.encoder, **fit.models}
    arrays: dict[str, Any] = {f"{part}.{name}": own for part, named in parts.items() for name, own in named.items()}
    np.savez_compressed(folder / ARRAYS, times=fit.times, **arrays)
    write_json(folder / SUMMARY, summary)


def load(folder: Path) -> tuple[Fit, dict[str, Any]]:
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} is not a folder that prognose fit wrote: it has no {SUMMARY}")
    with loading(folder), np.load(folder / ARRAYS, allow_pickle=False) as stored:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["format_version"] > FORMAT_VERSION:
            raise ValueError("a newer histolink wrote it")
        encoder, *models = (
            {name.partition(".")[2]: stored[name] for name in stored if name.startswith(f"{part}.")}
            for part in ("encoder", *MEMBERS)
        )
        fit = Fit(stored["times"], encoder, {name: own for name, own in zip(MEMBERS, models, strict=True) if own})
        if FOREST in fit.models:
            check_forest(fit.models[FOREST], encoder["projection"].shape[1], len(fit.times))
        if not np.isfinite(fit.curves(np.full((1, len(summary["predictors"])), np.nan))[summary["model"]]).all():
            raise ValueError("its weights are not numbers")
    return fit, summary
