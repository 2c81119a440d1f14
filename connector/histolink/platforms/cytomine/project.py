"""A Cytomine project: its images, terms and people, and what we may do in it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from histolink.errors import InputError
from histolink.kinds import Colour, Kind
from histolink.platforms.cytomine.server import Item, Server
from histolink.platforms.cytomine.transport import ServerError


def _ids_of(wanted: Iterable[str | int], names: dict[int, str], kind: str) -> list[int]:
    ids = []
    for name in wanted:
        by_name = [number for number, own in names.items() if own.casefold() == str(name).strip().casefold()]
        if not (matches := [number for number in names if str(number) == str(name)] or by_name):
            raise InputError(f"the project has no {kind} {name!r}; it has: {', '.join(list(names.values())[:30])}")
        ids += matches
    return ids


def image_name(image: Item) -> str:
    """In a blinded project the file name is hidden."""
    return str(image.get("instanceFilename") or image.get("blindedName") or image["id"])


class Project:
    def __init__(self, server: Server, number: int) -> None:
        self.server, self.id = server, int(number)
        try:
            self.info = server.get(f"project/{self.id}.json")
        except ServerError as error:
            raise InputError(f"project {self.id} cannot be opened: {error}") from None
        self.terms = self._read_terms()
        """Names by id."""

    def _read_terms(self) -> dict[int, str]:
        ontology = self.info.get("ontology")
        return {term["id"]: term["name"] for term in self.server.terms(ontology)} if ontology else {}

    @cached_property
    def people(self) -> dict[int, str]:
        """Members' user names by id."""
        return {user["id"]: user["username"] for user in self.server.collection(f"project/{self.id}/user.json")}

    @cached_property
    def is_manager(self) -> bool:
        user = self.server.user
        managers = {manager["id"] for manager in self.server.collection(f"project/{self.id}/admin.json")}
        # A job's user acts with the rights of whoever launched it.
        return bool(user.get("adminByNow")) or bool(managers & {user["id"], user.get("user")})

    def why_not_writable(self) -> str | None:
        if self.server.user.get("guestByNow"):
            return "this is a guest account, which may not write"
        if self.info.get("isReadOnly") and not self.is_manager:
            return "the project is read-only, and this account is not one of its managers"
        if self.info.get("isRestricted") and not self.is_manager:
            return "the project is restricted, so only a manager may add scores to other people's regions and images"
        return None

    def check_writable(self) -> None:
        if reason := self.why_not_writable():
            raise InputError(f"nothing can be pushed to project {self.id}: {reason}")

    @property
    def hides_layers(self) -> bool:
        return bool(self.info.get("hideUsersLayers") or self.info.get("hideAdminsLayers")) and not self.is_manager

    def images(self, wanted: Sequence[str | int] = ()) -> list[Item]:
        images = {image["id"]: image for image in self.server.collection(f"project/{self.id}/imageinstance.json")}
        chosen = _ids_of(wanted, {number: image_name(image) for number, image in images.items()}, "image") or images
        return [images[number] for number in sorted(set(chosen))]

    def term_names(self, wanted: Iterable[str | int]) -> tuple[str, ...]:
        return tuple(self.terms[number] for number in _ids_of(wanted, self.terms, "term"))

    def user_ids(self, wanted: Sequence[str | int]) -> list[int]:
        return _ids_of(wanted, self.people, "member") if wanted else []

    def terms_by_name(self) -> dict[str, int]:
        return {name.strip().lower(): number for number, name in sorted(self.terms.items(), reverse=True)}

    def grade_terms(self, kind: Kind) -> list[int]:
        """The ids of the terms for its four classes, which are created where they are missing."""
        ids = self.term_ids(dict(zip(kind.cytomine_terms, kind.colours, strict=True)))
        return [ids[name] for name in kind.cytomine_terms]

    def term_ids(self, colours: Mapping[str, Colour]) -> dict[str, int]:
        """Both are by name. A missing term is created."""
        if not self.info.get("ontology"):
            raise InputError("the project has no ontology, so nuclei cannot be given terms: choose one in its settings")

        def missing() -> list[Item]:
            self.terms = self._read_terms()
            return [
                {"name": name, "color": f"#{bytes(colour).hex()}", "ontology": self.info["ontology"]}
                for name, colour in colours.items()
                if name.lower() not in self.terms_by_name()
            ]

        if not self.terms_by_name().keys() >= {name.lower() for name in colours}:
            self.server.create(missing, lambda term: self.server.http.json("POST", "term.json", json=term), "the terms")
        return {name: self.terms_by_name()[name.lower()] for name in colours}
