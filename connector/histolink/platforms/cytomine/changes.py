"""Noticing which images people have worked on. Cytomine has no feed of changes, and may hold millions of our nuclei."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence

from histolink.platforms.cytomine.image import terms_by_user
from histolink.platforms.cytomine.project import Project
from histolink.platforms.cytomine.server import Item
from histolink.platforms.cytomine.transport import ServerError, UncertainError
from histolink.runs import fingerprint
from histolink.stopping import checkpoint

_SWEEP_SHARE, _LONGEST_SWEEP = 0.05, 5


def _listed(project: Project, /, **filters: object) -> Sequence[Item]:
    return project.server.collection("annotation.json", showMeta="true", showTerm="true", **filters)


def _digest(project: Project, items: Iterable[Item]) -> str:
    return fingerprint(
        [
            (
                [item.get(name) for name in ("id", "updated", "location", "nbComments")],
                [(project.terms.get(term), user) for term, user in sorted(terms_by_user(item))],
            )
            for item in sorted(items, key=lambda item: item["id"])
        ]
    )


def peoples_work(project: Project) -> dict[int, str]:
    """By image, a digest of its reviews and of the layers that cannot hold this account's nuclei. Two requests."""
    items = list(_listed(project, project=project.id, reviewed="true"))
    if others := sorted(project.people.keys() - {project.server.user["id"]}):
        items += _listed(project, project=project.id, users=",".join(map(str, others)), showWKT="true")
    by_image = defaultdict(list)
    for item in items:
        by_image[item["image"]].append(item)
    return {image: _digest(project, own) for image, own in by_image.items()}


class Sweep:
    """Corrections, and regions in this account's own layer, show only in a list of all an image's annotations.

    Images where the account has just drawn are listed at once, and the others in turn, for a share of the time.
    """

    def __init__(self) -> None:
        self.digests: dict[int, str] = {}
        self._turns: deque[int] = deque()
        self._newest = int(time.time() * 1000)
        self._credit, self._credited = 0.0, time.monotonic()

    def look_at(self, project: Project, image: int) -> None:
        checkpoint()
        try:
            self.digests[image] = _digest(project, _listed(project, image=image))
        except ServerError as error:
            if isinstance(error, UncertainError):
                # This raises in an outage. Otherwise the fault is this image's, and its sync will report it.
                project.server.get(f"project/{project.id}.json")
            self.digests[image] = "unlisted"

    def _just_drawn_on(self, project: Project) -> set[int]:
        drawn = _listed(project, project=project.id, user=project.server.user["id"], afterThan=self._newest)
        times = [(int(item.get("created") or 0), item["image"]) for item in drawn]
        images = {image for created, image in times if created > self._newest}
        self._newest = max([self._newest, *(created for created, _ in times)])
        return images

    def advance(self, project: Project, images: Collection[int]) -> None:
        for image in self._just_drawn_on(project).intersection(images):
            self.look_at(project, image)
        started = time.monotonic()
        self._credit = min(self._credit + (started - self._credited) * _SWEEP_SHARE, _LONGEST_SWEEP)
        self._turns = self._turns or deque(images)
        while self._turns and time.monotonic() - started < self._credit:
            if (image := self._turns.popleft()) in images:
                self.look_at(project, image)
        self._credited = time.monotonic()
        self._credit -= self._credited - started
