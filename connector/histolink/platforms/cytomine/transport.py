"""Raw HTTP to one server: signing, pooling, timeouts and back-off. No key or token leaves it in a message."""

import base64
import hmac
import random
from email.utils import formatdate
from typing import Any
from urllib.parse import urljoin, urlsplit

import orjson
import requests
from requests.adapters import HTTPAdapter

from histolink import limits
from histolink.errors import InputError, SlideError
from histolink.platforms.cytomine.credentials import Credentials
from histolink.stopping import checkpoint

CONNECTIONS = 6
"""At most this many requests are in flight."""
ATTEMPTS = 8
FIRST_WAIT = 0.25
TIMEOUT = (10.0, 300.0)
"""Seconds to connect, and to wait for a reply: a server lists 100,000 annotations slowly."""

_PASSING = (408, 429, 500, 502, 503, 504)


class ServerError(SlideError):
    """The server refused. `status` is 0 where it could not be reached."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class UncertainError(ServerError):
    """A request failed in a way that may pass, and may have been carried out all the same."""


class LoginError(InputError):
    """The server does not accept who we say we are."""


def back_off(attempt: int) -> None:
    checkpoint(min(FIRST_WAIT * 2**attempt, 20) * random.uniform(0.5, 1))


def signature(private_key: str, *fields: str) -> str:
    return base64.b64encode(hmac.digest(private_key.encode(), "\n".join(fields).encode(), "sha1")).decode()


def reason_in(body: Any, depth: int = 1) -> str:
    """The message of a refusal, which each generation and kind of call puts somewhere else."""
    limits.check_nesting(depth, "Cytomine's reply")
    if isinstance(body, list):
        return reason_in(body[0], depth + 1) if body else ""
    if isinstance(body, dict):
        return next(filter(None, (reason_in(body.get(key), depth + 1) for key in ("errors", "message", "data"))), "")
    return body if isinstance(body, str) else ""


def _body(response: requests.Response) -> bytes:
    """Counted as it arrives, since a stated length says nothing of a compressed reply."""
    parts, size = [], 0
    for part in response.iter_content(limits.MB):
        parts.append(part)
        size += len(part)
        limits.check_bytes(size, limits.REPLY_MB, "Cytomine's reply")
    return b"".join(parts)


class Transport:
    """One instance serves many threads."""

    def __init__(self, credentials: Credentials, *, signs_path: bool = True) -> None:
        self.credentials, self.signs_path = credentials, signs_path
        self._secrets = {credentials.public_key, credentials.private_key} - {""}
        self._session = requests.Session()
        self._session.mount(credentials.origin, HTTPAdapter(pool_maxsize=CONNECTIONS, pool_block=True))
        self._session.headers.update({"Accept": "application/json, */*", "X-Requested-With": "XMLHTTPRequest"})

    def close(self) -> None:
        self._session.close()

    def redacted(self, text: str) -> str:
        for secret in self._secrets.copy():
            text = text.replace(secret, "[secret]")
        return " ".join(text.split())[:300]

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        credentials = self.credentials
        if not str(request.url).lower().startswith(f"{credentials.origin.lower()}/"):
            request.headers.pop("Cookie", None)
        elif credentials.token:
            self._secrets.add(token := credentials.token())
            request.headers["Authorization"] = f"Bearer {token}"
        else:
            request.headers["Date"] = date = formatdate().replace("-0000", "+0000")
            fields = [
                str(request.method),
                "",
                request.headers.get("Content-Type", ""),
                date,
                *[request.path_url] * self.signs_path,
            ]
            request.headers["Authorization"] = (
                f"CYTOMINE {credentials.public_key}:{signature(credentials.private_key, *fields)}"
            )
        return request

    def _once(self, method: str, path: str, *, follow: bool = False, **options: Any) -> bytes:
        url, what = urljoin(f"{self.credentials.origin}/api/", path), f"{method} {path}"
        for _ in range(4):
            try:
                with self._session.request(
                    method, url, auth=self._authorise, timeout=TIMEOUT, allow_redirects=False, stream=True, **options
                ) as response:
                    content = _body(response)
            except requests.exceptions.SSLError:
                raise LoginError(
                    f"the certificate of {urlsplit(url).hostname} cannot be verified: see REQUESTS_CA_BUNDLE"
                ) from None
            except requests.RequestException as error:
                raise UncertainError(
                    f"{self.credentials.origin} did not answer {what} ({type(error).__name__})"
                ) from None
            if not (response.is_redirect and follow):
                break
            url, options = urljoin(url, response.headers["Location"]), {}
        status = response.status_code
        if status < 300:
            return content
        if status == 401 or response.is_redirect:
            target = urlsplit(response.headers.get("Location", ""))
            where = f" (it redirects to {target.scheme}://{target.hostname})" if target.hostname else ""
            proof = "token, which may have expired" if self.credentials.token else "keys"
            raise LoginError(f"{self.credentials.origin} does not accept the {proof}{where}")
        try:
            reason = reason_in(orjson.loads(content))
        except orjson.JSONDecodeError:
            reason = response.reason
        message = f"Cytomine answered {status} to {what}: {self.redacted(reason)}"
        raise (UncertainError if status in _PASSING else ServerError)(message, status)

    def request(self, method: str, path: str, *, attempts: int = ATTEMPTS, **options: Any) -> bytes:
        """`path` is under /api/. A POST is sent once: the caller must look at the server before sending it again."""
        if "json" in options:
            options |= {"data": orjson.dumps(options.pop("json")), "headers": {"Content-Type": "application/json"}}
        for attempt in range(0 if method == "POST" else attempts - 1):
            try:
                return self._once(method, path, **options)
            except UncertainError:
                back_off(attempt)
        return self._once(method, path, **options)

    def json(self, method: str, path: str, **options: Any) -> Any:
        try:
            return orjson.loads(self.request(method, path, **options))
        except orjson.JSONDecodeError:
            raise ServerError(
                f"the reply to {method} {path} is not JSON: is {self.credentials.origin} a Cytomine server?"
            ) from None
