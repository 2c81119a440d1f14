"""A laboratory's settings for a marker, and the TOML file that holds them."""

import json
import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from histolink import limits
from histolink.errors import InputError
from histolink.markers.names import MARKERS, OUTLINES_ONLY, parse_marker

FORMAT_VERSION = 1
THRESHOLDS = ("weak", "moderate", "strong")
MEMBRANE_THRESHOLDS = ("membrane_faint", "membrane_weak", "membrane_intense")
_CHOICES = {"method": ("corrected", "published"), "allred_intensity": ("dominant", "average")}
_RANGES = {
    "weak": (0, 1),
    "moderate": (0, 1),
    "strong": (0, 1),
    "low_positive_floor": (0, 100),
    "min_cells": (0, 10**9),
    **dict.fromkeys((*MEMBRANE_THRESHOLDS, "lymphocyte_dab"), (0, 3)),
    "membrane_ridge": (0.01, 1),
    "membrane_complete": (0.5, 1),
    "membrane_stained": (0, 1),
    "lymphocyte_smallest": (0, 500),
    "lymphocyte_largest": (0, 500),
}
_VECTOR_RANGES = {"white": (50, 255), "haematoxylin": (0, 1), "dab": (0, 1)}
_LIST_LENGTHS = {"membrane_weights": 8, "nucleus_weights": 3, "membrane_centres": 6}


@dataclass(frozen=True)
class Profile:
    """docs/profiles.md explains each setting."""

    method: str = "corrected"
    weak: float = 0.025
    moderate: float = 0.06
    strong: float = 0.11
    white: tuple[float, float, float] | None = None
    haematoxylin: tuple[float, float, float] | None = None
    dab: tuple[float, float, float] | None = None
    check_stain: bool = True
    allred_intensity: str = "dominant"
    low_positive_floor: float = 0.0
    min_cells: int = 100
    membrane_ridge: float = 0.05
    membrane_faint: float = 0.08
    membrane_weak: float = 0.2
    membrane_intense: float = 0.7
    membrane_complete: float = 0.75
    membrane_stained: float = 0.3
    membrane_weights: tuple[float, ...] | None = None
    nucleus_weights: tuple[float, ...] | None = None
    membrane_centres: tuple[float, ...] | None = None
    lymphocyte_dab: float = 0.35
    lymphocyte_smallest: float = 15.0
    lymphocyte_largest: float = 80.0

    @property
    def thresholds(self) -> tuple[float, float, float]:
        return self.weak, self.moderate, self.strong

    @property
    def membrane_thresholds(self) -> tuple[float, float, float]:
        return self.membrane_faint, self.membrane_weak, self.membrane_intense


BUILT_IN = {"default": Profile(), "published": Profile(method="published")}


def _is_number(value: Any, limits: tuple[float, float]) -> bool:
    return type(value) in (int, float) and limits[0] <= value <= limits[1]


def _checked(key: str, value: Any) -> Any:
    if key in _CHOICES:
        if not isinstance(value, str) or value.strip().lower() not in _CHOICES[key]:
            raise ValueError(f"{key} must be {' or '.join(map(repr, _CHOICES[key]))}, not {value!r}")
        return value.strip().lower()
    if key in _RANGES:
        if not _is_number(value, _RANGES[key]):
            raise ValueError(f"{key} must be a number from {_RANGES[key][0]} to {_RANGES[key][1]}, not {value!r}")
        return value
    if key in _VECTOR_RANGES:
        low, high = limits = _VECTOR_RANGES[key]
        if not (
            isinstance(value, list)
            and len(value) == 3
            and all(_is_number(part, limits) for part in value)
            and any(value)
        ):
            raise ValueError(f"{key} must be red, green and blue, each from {low} to {high}, not {value!r}")
        length = 1 if key == "white" else math.hypot(*value)
        return tuple(part / length for part in value)
    if key in _LIST_LENGTHS:
        is_list = isinstance(value, list) and len(value) == _LIST_LENGTHS[key]
        if not (is_list and all(_is_number(part, (-1e6, 1e6)) for part in value)):
            raise ValueError(f"{key} must be {_LIST_LENGTHS[key]} numbers, as calibrate writes them, not {value!r}")
        return tuple(value)
    if key == "check_stain":
        if not isinstance(value, bool):
            raise ValueError(f"check_stain must be true or false, not {value!r}")
        return value
    raise ValueError(f"unknown setting {key!r}: the settings are {', '.join(field.name for field in fields(Profile))}")


def with_settings(base: Profile, table: dict[str, Any]) -> Profile:
    settings = {key.strip().lower(): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError("a setting is given twice, in different letter case")
    profile = replace(base, **{key: _checked(key, value) for key, value in settings.items()})
    if not profile.weak < profile.moderate < profile.strong:
        raise ValueError(f"thresholds must rise from weak to strong, not {profile.thresholds}")
    if not profile.membrane_faint < profile.membrane_weak < profile.membrane_intense:
        raise ValueError(
            f"thresholds must rise from membrane_faint to membrane_intense, not {profile.membrane_thresholds}"
        )
    if profile.lymphocyte_smallest >= profile.lymphocyte_largest:
        raise ValueError("lymphocyte_smallest must be less than lymphocyte_largest")
    # Each stain must absorb what it is known to, or the two cannot be separated.
    if profile.haematoxylin and profile.haematoxylin[0] - profile.haematoxylin[2] < 0.05:
        raise ValueError("haematoxylin must absorb more red than blue: give optical densities, not a colour")
    if profile.dab and profile.dab[2] - profile.dab[0] < 0.05:
        raise ValueError("dab must absorb more blue than red: give optical densities, not a colour")
    return profile


def _parse(text: str) -> dict[str, Profile]:
    document = tomllib.loads(text)
    shared = {key: value for key, value in document.items() if not isinstance(value, dict)}
    versions = [shared.pop(key) for key in list(shared) if key.lower() == "format_version"]
    if versions not in ([], [FORMAT_VERSION]):
        raise ValueError(f"format_version is {versions[0]!r}, and this histolink reads the number {FORMAT_VERSION}")
    base = with_settings(Profile(), shared)
    own: dict[str, Profile] = {}
    for name, table in document.items():
        if isinstance(table, dict):
            if (marker := parse_marker(name)) in own:
                raise ValueError(f"[{name}] is given twice")
            own[marker] = with_settings(base, table)
    return dict.fromkeys(MARKERS, base) | own


def load_profiles(source: str | os.PathLike[str]) -> dict[str, Profile]:
    """The profile for each marker, from a built-in name or a TOML file."""
    if isinstance(source, str) and source.lower() in BUILT_IN:
        return dict.fromkeys(MARKERS, BUILT_IN[source.lower()])
    path = Path(source)
    if not path.is_file():
        raise InputError(f"profile {source} is neither a file nor one of: {', '.join(BUILT_IN)}")
    try:
        limits.check_bytes(path.stat().st_size, limits.PROFILE_MB)
        return _parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"profile {path} is not UTF-8 text: save it as UTF-8") from error
    except RecursionError:
        raise InputError(f"profile {path}: it is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise InputError(f"profile {path}: {error}") from error


def _settings_text(profile: Profile, base: Profile, *, with_thresholds: bool) -> str:
    changed = {key for key, value in asdict(profile).items() if value != getattr(base, key)}
    if with_thresholds or changed & set(THRESHOLDS):
        changed |= set(THRESHOLDS)
    # JSON spells these numbers, words and lists as TOML does.
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in asdict(profile).items() if key in changed)


def profiles_text(profiles: Mapping[str, Profile]) -> str:
    """The TOML from which `load_profiles` gives these profiles."""
    # A section cannot take a vector back, so one that some marker lacks is not shared.
    unshared: dict[str, Any] = {
        key: None
        for key in (*_VECTOR_RANGES, *_LIST_LENGTHS)
        if any(getattr(own, key) is None for own in profiles.values())
    }
    shared = replace(profiles[OUTLINES_ONLY], **unshared)
    text = f"format_version = {FORMAT_VERSION}\n{_settings_text(shared, Profile(), with_thresholds=True)}"
    for marker, profile in profiles.items():
        if own := _settings_text(profile, shared, with_thresholds=False):
            text += f"\n[{marker}]\n{own}"
    return text
