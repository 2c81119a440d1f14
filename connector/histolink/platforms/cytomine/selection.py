"""Which of an image's annotations are its regions to analyse."""

from dataclasses import replace
from typing import TypedDict

from histolink.platforms.cytomine.image import Image
from histolink.platforms.cytomine.project import Project
from histolink.regions import Region

Names = str | int | list[str | int] | tuple[str | int, ...]


class Choice(TypedDict, total=False):
    """Images, terms and users are given by name or id."""

    images: Names
    roi_terms: Names
    roi_users: Names
    reviewed_only: bool


def _listed(names: Names) -> list[str | int]:
    return [names] if isinstance(names, str | int) else list(names)


class Selection:
    def __init__(self, project: Project, choice: Choice) -> None:
        self.images = project.images(_listed(choice.get("images", ())))
        self.terms = project.term_names(_listed(choice.get("roi_terms", ())))
        self._users = project.user_ids(_listed(choice.get("roi_users", ())))
        self._reviewed_only = choice.get("reviewed_only", False)

    def regions(self, image: Image) -> list[Region]:
        """All of them, with those that are not chosen unlisted: a control is cut out whoever drew it."""
        regions, reviewed = [], image.reviewed
        for row, region in image.regions(self.terms).items():
            is_wanted = (not self._users or image.users[row] in self._users) and (
                not self._reviewed_only or region.id in reviewed
            )
            regions.append(replace(region, is_listed=is_wanted))
        return regions
