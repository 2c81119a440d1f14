"""Writes the descriptors in manifests/ from the apps' declarations."""

import json
from pathlib import Path
from typing import Any

import yaml

from histolink import __version__
from histolink.platforms.cytomine.apps import APPS, SET_BY_SERVER, TASK_OUTPUTS, App, Parameter

MANIFESTS = Path(__file__).parents[1] / "manifests"

_SCHEMA = (
    "https://raw.githubusercontent.com/cytomine/cytomine/main/app-engine/src/main/resources/schemas/tasks/task.v0.json"
)
_AUTHOR = {
    "first_name": "histolink",
    "last_name": "maintainers",
    "organization": "histolink",
    "email": "histolink@example.org",
}
_PICKERS = {
    "imageinstance": ("/api/project/$currentProject$/imageinstance.json", "instanceFilename"),
    "term": ("/api/ontology/$currentOntology$/term.json", "name"),
}


def namespace(app: App) -> str:
    return f"org.histolink.{app.name}"


def _flagged(name: str, kind: str) -> dict[str, Any]:
    # The router replaces keys as plain text, so none may be part of another.
    return {"id": name, "type": kind, "value-key": f"{name.upper()}_VALUE", "command-line-flag": f"--{name}"}


def _job_input(parameter: Parameter) -> dict[str, Any]:
    kind = {"choice": "String", "number": "Number", "boolean": "Boolean"}.get(parameter.kind, "ListDomain")
    choices = f" One of: {', '.join(parameter.choices)}." * bool(parameter.choices)
    described = _flagged(parameter.id, kind) | {"name": parameter.title, "description": parameter.description + choices}
    described["optional"] = "job" not in parameter.required_in
    if parameter.default is not None:
        described["default-value"] = parameter.default
    if parameter.kind in _PICKERS:
        uri, attribute = _PICKERS[parameter.kind]
        described |= {"uri": uri, "uri-print-attribute": attribute, "uri-sort-attribute": attribute}
    return described


def job_descriptor(app: App) -> dict[str, Any]:
    inputs = [
        _flagged(name, kind) | {"name": name, "optional": False, "set-by-server": True}
        for name, kind in SET_BY_SERVER.items()
    ]
    inputs += [_job_input(parameter) for parameter in app.parameters if "job" in parameter.forms]
    return {
        "name": f"histolink-{app.name}",
        "description": app.description,
        "schema-version": "cytomine-0.1",
        "container-image": {"image": f"histolink/s_histolink-{app.name}", "type": "singularity"},
        "command-line": " ".join(["histolink", *(item["value-key"] for item in inputs)]),
        "inputs": inputs,
    }


def _task_input(parameter: Parameter) -> dict[str, Any]:
    kind = {"id": "enumeration", "values": list(parameter.choices)} if parameter.choices else parameter.kind
    described = {"display_name": parameter.title, "description": parameter.description, "type": kind}
    described |= {"optional": "task" not in parameter.required_in}
    return described if parameter.default is None else described | {"default": parameter.default}


def _task_output(kind: str, title: str, description: str) -> dict[str, Any]:
    described = {"display_name": title, "description": description}
    if kind != "geometry":
        return described | {"type": kind}
    # Only with this does the server move shapes from a crop to their place on the slide.
    return described | {"type": {"id": "array", "subtype": kind}, "dependencies": {"derived_from": "inputs/image"}}


def task_descriptor(app: App) -> dict[str, Any]:
    return {
        "$schema": _SCHEMA,
        "name": f"histolink {app.name}",
        "name_short": f"histolink_{app.name}",
        "namespace": namespace(app),
        "version": __version__,
        "description": app.description,
        "authors": [_AUTHOR],
        "configuration": {
            "input_folder": "/inputs",
            "output_folder": "/outputs",
            "resources": {"cpus": 2, "ram": "4Gi", "gpus": 0},
        },
        "inputs": {parameter.id: _task_input(parameter) for parameter in app.parameters if "task" in parameter.forms},
        "outputs": {name: _task_output(*output) for name, output in TASK_OUTPUTS.items()},
    }


def descriptors() -> dict[Path, str]:
    texts = {}
    for app in APPS.values():
        texts[MANIFESTS / app.name / "descriptor.json"] = json.dumps(job_descriptor(app), indent=2) + "\n"
        texts[MANIFESTS / app.name / "descriptor.yml"] = yaml.safe_dump(task_descriptor(app), sort_keys=False)
    return texts


if __name__ == "__main__":
    for path, text in descriptors().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
