"""Where a server is, and what proves who we are to it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict
from urllib.parse import urlsplit

from histolink.errors import InputError


class Login(TypedDict, total=False):
    """What is not given is taken from CYTOMINE_HOST, CYTOMINE_PUBLIC_KEY, CYTOMINE_PRIVATE_KEY and CYTOMINE_TOKEN."""

    host: str | None
    public_key: str | None
    private_key: str | None
    token: str | Callable[[], str] | None
    """A function is asked before each request, and so can renew it."""
    connection: Any
    """A `cytomine.Cytomine` of the official client, in place of all the above."""


@dataclass(frozen=True)
class Credentials:
    origin: str
    public_key: str = field(default="", repr=False)
    private_key: str = field(default="", repr=False)
    token: Callable[[], str] | None = field(default=None, repr=False)


def checked_secret(secret: str) -> str:
    # A library that met such a character in a header would print the whole header.
    if not re.fullmatch(r"[!-~]+", secret := secret.strip()):
        raise InputError("a Cytomine key or token is empty, or holds a space or a character that none has")
    return secret


def _origin(host: str) -> str:
    try:
        split = urlsplit(host if "://" in host else f"https://{host}")
        is_plain = split.scheme in ("http", "https") and split.hostname and (split.port or True)
    except ValueError:
        is_plain = False
    if not is_plain or "@" in split.netloc or split.query or split.path.strip("/") not in ("", "api"):
        raise InputError("the Cytomine host must be a name, or an http(s) address with no path or password")
    return f"{split.scheme}://{split.netloc}"


def credentials_from(login: Login) -> Credentials:
    if (client := login.get("connection")) is not None:
        # The official client has no public way to its keys or protocol.
        login = {
            "host": f"{client._protocol}://{client.host}",
            "public_key": client._public_key,
            "private_key": client._private_key,
        }

    def setting(name: str) -> Any:
        return login.get(name) or os.environ.get(f"CYTOMINE_{name.upper()}")

    if not setting("host"):
        raise InputError("give the Cytomine server with --host or CYTOMINE_HOST")
    origin, token = _origin(setting("host").strip()), setting("token")
    if setting("public_key") and setting("private_key") and not login.get("token"):
        return Credentials(origin, checked_secret(setting("public_key")), checked_secret(setting("private_key")))
    if not token:
        raise InputError(
            "give your Cytomine keys (CYTOMINE_PUBLIC_KEY and CYTOMINE_PRIVATE_KEY) or a token (CYTOMINE_TOKEN)"
        )
    return Credentials(origin, token=lambda: checked_secret(token() if callable(token) else token))
