"""The two apps and their parameters, declared once. Jobs, tasks and all descriptors are made from this."""

from typing import NamedTuple

from histolink.errors import InputError
from histolink.markers.names import MARKERS, SCORED


class Parameter(NamedTuple):
    id: str
    title: str
    description: str
    kind: str
    """`choice`, `number`, `boolean`, `image`, or the kind of thing on the server that several are picked from."""
    choices: tuple[str, ...] = ()
    default: str | bool | None = None
    required_in: tuple[str, ...] = ()
    forms: tuple[str, ...] = ("job", "task")


class App(NamedTuple):
    name: str
    description: str
    parameters: tuple[Parameter, ...]


def _parameters(marker: Parameter, push: str) -> tuple[Parameter, ...]:
    job, task = ("job",), ("task",)
    return (
        Parameter(
            "image",
            "Image or region",
            "An annotation, or an image that is one file.",
            "image",
            required_in=task,
            forms=task,
        ),
        Parameter("cytomine_id_images", "Images", "By default, all of the project's.", "imageinstance", forms=job),
        Parameter(
            "cytomine_id_roi_terms",
            "Terms of tumour regions",
            "By default, regions with no term or Tumor.",
            "term",
            forms=job,
        ),
        marker,
        Parameter(
            "mpp",
            "Microns per pixel",
            "About 0.25 at 40x and 0.5 at 20x. A task is not told the image's own.",
            "number",
            required_in=task,
        ),
        Parameter(
            "profile",
            "Profile",
            "default corrects for light and background; published does not.",
            "choice",
            ("default", "published"),
            "default",
        ),
        Parameter(
            "whole_tissue",
            "Whole tissue",
            "Analyse all tissue of images with no region.",
            "boolean",
            default=False,
            forms=job,
        ),
        Parameter(
            "all_tumour",
            "All tissue is tumour",
            "Score a whole slide, any control on it included.",
            "boolean",
            default=False,
        ),
        Parameter(
            "push",
            "Nuclei to push",
            "auto leaves them out where they are very many.",
            "choice",
            ("auto", "all", "scores"),
            push,
            forms=job,
        ),
    )


APPS = {
    app.name: app
    for app in (
        App(
            "prelabel",
            "Outlines nuclei for pathologists to correct. For research only.",
            _parameters(
                Parameter("marker", "Marker", "Also class the nuclei for this marker.", "choice", MARKERS), "all"
            ),
        ),
        App(
            "score",
            "Finds and classes nuclei, and scores ER, PR, Ki-67, HER2 or lymphocytes. For research only.",
            _parameters(
                Parameter(
                    "marker", "Marker", "What the slide is stained for.", "choice", SCORED, required_in=("job", "task")
                ),
                "auto",
            ),
        ),
    )
}

SET_BY_SERVER = {
    "cytomine_host": "String",
    "cytomine_public_key": "String",
    "cytomine_private_key": "String",
    "cytomine_id_project": "Number",
    "cytomine_id_software": "Number",
}

TASK_OUTPUTS = {
    "nuclei": ("geometry", "Nuclei", "Their outlines; none where they are too many for the engine."),
    "summary": ("string", "Summary", "The scores in one line."),
    "scores": ("file", "Scores", "A CSV table."),
    "overlay": ("image", "Overlay", "The outlines in their classes' colours, or a heat map where they are too many."),
    "report": ("file", "Report", "An HTML page."),
    "cells": ("file", "Cell file", "GeoParquet, with every nucleus and its class."),
}


def parameters_of(form: str) -> list[Parameter]:
    """What a job or a task reads. The apps differ only in what their descriptors offer and require."""
    return [
        parameter for parameter in APPS["prelabel"].parameters if parameter.id != "image" and form in parameter.forms
    ]


def parse_value(parameter: Parameter, text: str) -> object:
    """Numbers and choices stay text here, and are checked where every other command's are."""
    text = text.strip()
    if parameter.kind == "boolean":
        if text.lower() not in ("true", "false"):
            raise InputError(f"{parameter.id} must be true or false, not {text!r}")
        return text.lower() == "true"
    if parameter.id == "profile" and text not in parameter.choices:
        raise InputError(f"profile must be {' or '.join(parameter.choices)}, not {text!r}")
    return text if parameter.kind in ("choice", "number") else [part for part in text.split(",") if part]
