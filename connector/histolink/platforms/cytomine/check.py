"""`cytomine check`: what a server supports, found without changing anything on it."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

from histolink.errors import HistolinkError
from histolink.platforms.cytomine.credentials import Login, credentials_from
from histolink.platforms.cytomine.metadata import Owner, attachments, properties
from histolink.platforms.cytomine.pixels import open_image, stated_mpp
from histolink.platforms.cytomine.project import Project, image_name
from histolink.platforms.cytomine.server import COMMUNITY, CURRENT, LEGACY, Item, Server
from histolink.slides.pixel_size import is_believable
from histolink.slides.slide import Box

_APPS = {
    LEGACY: "software jobs",
    COMMUNITY: "none before CE 2025.1, whose tasks misplace the outlines of a region: use sync",
    CURRENT: "App Engine tasks, if the site runs the engine",
}


class Finding(NamedTuple):
    subject: str
    is_fine: bool
    detail: str


def _probe(subject: str, look: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, look())
    except HistolinkError as error:
        return Finding(subject, False, str(error))


def _image_findings(server: Server, image: Item) -> list[Finding]:
    def read(level: int) -> str:
        with open_image(server, image, (0.5, 0.5)) as slide:
            chosen = slide.levels[level]
            chosen.read(Box(0, 0, min(chosen.width, 128), min(chosen.height, 128)))
        return f"read from {image_name(image)}"

    return [
        _probe("pixel windows", lambda: read(0)),
        _probe("overview", lambda: read(-1)),
        _probe("annotations", lambda: f"{len(server.annotations(image['id'])):,} on that image"),
        _probe("properties", lambda: f"{len(properties(server, Owner.of(image)))} on that image"),
        _probe("attached files", lambda: f"{len(attachments(server, Owner.of(image)))} on that image"),
    ]


def cytomine_check(project: int | None = None, **login: Unpack[Login]) -> list[Finding]:
    """Log in and, with a project, try each kind of read that a sync makes."""
    with Server(credentials_from(login)) as server:
        proof = (
            "a token"
            if server.http.credentials.token
            else f"keys, {'long' if server.http.signs_path else 'short'} signature"
        )
        findings = [
            Finding("login", True, f"{server.user.get('username')}, with {proof}"),
            Finding("generation", True, server.generation),
            Finding("apps", True, _APPS[server.generation]),
        ]
        if project is None:
            names = ", ".join(f"{item['id']} ({item['name']})" for item in server.collection("project.json"))
            return [*findings, Finding("projects", True, f"{names or 'none'}; give --project to check one")]
        opened = Project(server, project)
        images, obstacle = opened.images(), opened.why_not_writable()
        lacking = [image_name(image) for image in images if not is_believable(stated_mpp(image))]
        findings += [
            Finding("writing", not obstacle, obstacle or "allowed by the project's settings; not tried"),
            Finding(
                "ontology",
                bool(opened.info.get("ontology")),
                f"{len(opened.terms)} terms" if opened.info.get("ontology") else "none",
            ),
            Finding(
                "pixel sizes",
                not lacking,
                f"missing for {', '.join(lacking)}" if lacking else f"{len(images)} images have one",
            ),
        ]
        return findings + (_image_findings(server, images[0]) if images else [])
