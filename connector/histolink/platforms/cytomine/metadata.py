"""Properties and attached files, on an image or an annotation."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from histolink.platforms.cytomine.server import Item, Server
from histolink.platforms.cytomine.transport import ServerError

PREFIX = "histolink."
"""Starts the key of every property of ours."""
RESULT_FILES = "histolink-result-"


class Owner(NamedTuple):
    class_name: str
    id: int

    @classmethod
    def of(cls, item: Item) -> Owner:
        return cls(item["class"], item["id"])

    @property
    def path(self) -> str:
        return f"domain/{self.class_name}/{self.id}"


def properties(server: Server, owner: Owner) -> Sequence[Item]:
    return sorted(server.collection(f"{owner.path}/property.json"), key=lambda item: item["id"])


def set_properties(
    server: Server, owner: Owner, values: Mapping[str, str], written: Mapping[str, Sequence[str]]
) -> None:
    """Make our properties `values`. One whose value is none of those `written` by us is a person's, and stays."""

    def missing() -> list[list[Item]]:
        seen = set()
        for item in properties(server, owner):
            key, path = item["key"], f"{owner.path}/property/{item['id']}.json"
            if item["value"] in written.get(key, ()):
                if key in seen or key not in values:
                    server.delete([path])
                elif item["value"] != values[key]:
                    server.http.request("PUT", path, json=item | {"value": values[key]})
            seen.add(key)
        about = {"domainClassName": owner.class_name, "domainIdent": owner.id}
        new = [about | {"key": key, "value": value} for key, value in values.items() if key not in seen]
        return [new] if new else []

    server.create(missing, lambda new: server.http.json("POST", f"{owner.path}/property.json", json=new), "the scores")


def attachments(server: Server, owner: Owner) -> Sequence[Item]:
    return sorted(server.collection(f"{owner.path}/attachedfile.json"), key=lambda item: item["id"])


def has_notes(server: Server, owner: Owner) -> bool:
    """Whether anything hangs on it that would be deleted with it. No search shows this."""
    for kind in ("property", "description", "tag_domain_association", "attachedfile"):
        try:
            reply = server.get(f"{owner.path}/{kind}.json")
        except ServerError as error:
            if error.status != 404:
                raise
        else:
            if reply.get("collection", reply):
                return True
    return False


def attach(server: Server, owner: Owner, files: Mapping[str, bytes]) -> list[Item]:
    """Add those of the files that are not there. Returns all that are attached then."""
    listed: list[Item] = []

    def missing() -> list[str]:
        listed[:] = attachments(server, owner)
        return sorted(files.keys() - {item["filename"] for item in listed})

    def send(name: str) -> Item:
        query = {"domainClassName": owner.class_name, "domainIdent": owner.id, "filename": name}
        reply: Item = server.http.json(
            "POST", "attachedfile.json", params=query, files={"files[]": (name, files[name])}
        )
        return reply

    server.create(missing, send, "the attached files")
    return listed


def keep_only(server: Server, listed: Sequence[Item], names: Collection[str], family: str) -> None:
    """Remove the files whose names start with `family`, but for the first copy of each of `names`."""
    kept = {item["filename"]: item["id"] for item in reversed(listed) if item["filename"] in names}.values()
    server.delete(
        f"attachedfile/{item['id']}.json"
        for item in listed
        if item["filename"].startswith(family) and item["id"] not in kept
    )
