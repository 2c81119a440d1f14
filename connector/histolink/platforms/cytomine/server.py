"""A Cytomine server's REST calls, with the differences between its generations smoothed over."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

from histolink.parallel import ordered_map
from histolink.platforms.cytomine import transport
from histolink.platforms.cytomine.credentials import Credentials
from histolink.platforms.cytomine.transport import (
    LoginError,
    ServerError,
    Transport,
    UncertainError,
    back_off,
    reason_in,
)

type Item = dict[str, Any]

LEGACY, COMMUNITY, CURRENT = "legacy 3.x", "CE 2023-2025", "current"
_TERMS_PAGE = 500


class Server:
    """Making one logs in, and finds out which generation it is."""

    def __init__(self, credentials: Credentials) -> None:
        self.http = Transport(credentials)
        try:
            self.user = self._log_in()
        except ServerError as error:
            raise LoginError(str(error)) from None
        # Source builds report version 0.0.0, but Spring moved every class into a `domain` package.
        is_spring = ".domain." in str(self.user.get("class", ".domain."))
        self.generation = (
            CURRENT if credentials.token or not self.http.signs_path else COMMUNITY if is_spring else LEGACY
        )

    def _log_in(self) -> Item:
        try:
            return self._current_user()
        except LoginError:
            if self.http.credentials.token:
                raise
        self.http.signs_path = False
        return self._current_user()

    def _current_user(self) -> Item:
        user = self.http.json("GET", "user/current.json", attempts=5)
        if not isinstance(user, dict) or "id" not in user:
            raise LoginError(f"{self.http.credentials.origin} did not say who we are: is it a Cytomine server?")
        return user

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()

    def get(self, path: str) -> Item:
        item: Item = self.http.json("GET", path)
        return item

    def collection(self, path: str, **query: object) -> Sequence[Item]:
        """In one request: with pages, someone's deletion would shift another item out of sight."""
        reply = self.http.json("GET", path, params=query | {"max": 0})
        items: Sequence[Item] = reply["collection"]
        if len(items) < reply.get("size", 0):
            raise ServerError(f"Cytomine listed only {len(items)} of the {reply['size']} items of {path}")
        return items

    def terms(self, ontology: int) -> Sequence[Item]:
        """Current servers page these in their own way, and ignore the usual one."""
        terms: dict[int, Item] = {}
        for page in range(1000):
            query = {"page": page, "size": _TERMS_PAGE, "offset": len(terms), "max": _TERMS_PAGE}
            reply = self.http.json("GET", f"ontology/{ontology}/term.json", params=query)
            terms |= {term["id"]: term for term in reply["collection"]}
            if len(terms) >= reply["size"] or not reply["collection"]:
                break
        return sorted(terms.values(), key=lambda term: term["id"])

    def annotations(self, image: int, **filters: object) -> Sequence[Item]:
        return self.collection(
            "annotation.json", image=image, showWKT="true", showMeta="true", showTerm="true", **filters
        )

    def delete(self, paths: Iterable[str]) -> None:
        def delete_one(path: str) -> None:
            try:
                self.http.request("DELETE", path)
            except ServerError as error:
                # An earlier attempt may have worked without our hearing of it.
                if error.status != 404:
                    raise

        for _ in ordered_map(delete_one, paths, transport.CONNECTIONS):
            pass

    def repeat(self, send: Callable[[], object]) -> None:
        """For a POST that does no harm if it arrives twice."""
        for attempt in range(transport.ATTEMPTS - 1):
            with suppress(UncertainError):
                send()
                return
            back_off(attempt)
        send()

    def create[Part](self, missing: Callable[[], Sequence[Part]], send: Callable[[Part], Any], what: str) -> None:
        """Send parts until the server is seen to hold them all, or three rounds of clear replies change nothing.

        Cytomine has no way to make a POST safe to repeat, and answers 200 when it has saved nothing, so only
        `missing`, which looks at the server, is believed.
        """

        def attempt(part: Part) -> tuple[bool, str]:
            try:
                return True, self.http.redacted(reason_in(send(part)))
            except UncertainError as error:
                return False, str(error)

        parts, stalled = missing(), 0
        while parts:
            replies = list(ordered_map(attempt, parts, transport.CONNECTIONS))
            is_clear = all(clear for clear, _ in replies)
            if not is_clear:
                # What timed out may still be on its way into the database.
                back_off(stalled + 1)
            before, parts = parts, missing()
            stalled = stalled + (3 if is_clear else 1) if parts == before else 0
            if stalled >= transport.ATTEMPTS:
                raise ServerError(f"Cytomine did not save {what}: {replies[0][1]}")
