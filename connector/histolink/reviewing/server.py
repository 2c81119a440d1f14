"""The review page's server.

A reviewer's token travels in a header that the page adds, never in a cookie, so no other site can act for them.
"""

import secrets
import sqlite3
from collections.abc import Collection, Mapping
from itertools import chain, combinations, islice
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from flask import Flask, Response, abort, g, request
from werkzeug.exceptions import HTTPException

from histolink.agreement.categorical import cohen_kappas
from histolink.agreement.intervals import Bootstrap
from histolink.errors import HistolinkError, InputError
from histolink.platforms.relabel import NOT_A_NUCLEUS
from histolink.reviewing.pictures import Camera
from histolink.reviewing.queue import Queue
from histolink.reviewing.store import Decision, Store

_MOST_AT_ONCE = 60
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def agreement(standing: Mapping[str, Mapping[str, Decision]]) -> list[dict[str, Any]]:
    """Of each pair of reviewers, on the nuclei that both have decided."""
    pairs = []
    for first, second in combinations(sorted(standing), 2):
        if both := sorted(standing[first].keys() & standing[second].keys()):
            names, codes = np.unique(
                [[standing[own][key].label for key in both] for own in (first, second)], return_inverse=True
            )
            one, other = np.eye(len(names))[codes.reshape(2, -1)]
            kappa = cohen_kappas(Bootstrap([0] * len(both)), one, other, {"": 1 - np.eye(len(names))})[""].value
            pairs.append(
                {"reviewers": [first, second], "both": len(both), "same": int((one * other).sum()), "kappa": kappa}
            )
    return pairs


def create_app(
    queue: Queue, store: Store, camera: Camera, tokens: Mapping[str, str], hosts: Collection[str] | None, *, blind: bool
) -> Flask:
    """`tokens` are by reviewer. `hosts` are the names that it may be reached by; None is any."""
    app = Flask(__name__, static_url_path="")
    app.config["MAX_CONTENT_LENGTH"] = 1 << 16
    ranks = {key: rank for rank, key in enumerate(queue.keys)}

    @app.before_request
    def admit() -> None:
        if hosts is not None and urlsplit(request.host_url).hostname not in hosts:
            abort(403, "This server does not answer to that name.")
        if request.path.startswith("/api/"):
            is_foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
            if is_foreign or (request.origin or request.host_url).rstrip("/").partition("://")[2] != request.host:
                abort(403, "Requests from other sites are refused.")
            given = request.headers.get("Authorization", "").removeprefix("Bearer ").encode(errors="replace")
            known = [name for name, token in tokens.items() if secrets.compare_digest(given, token.encode())]
            g.reviewer = known[0] if known else abort(401, "Open the link that histolink review printed for you.")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Any:
        return {"error": error.description}, error.code

    @app.errorhandler(sqlite3.Error)
    def fail(error: sqlite3.Error) -> Any:
        return {"error": f"The database could not be written: {error}"}, 500

    @app.errorhandler(InputError)
    def decline(error: InputError) -> Any:
        return {"error": str(error)}, 409

    def checked(rank: object) -> int:
        return rank if type(rank) is int and 0 <= rank < len(ranks) else abort(404, "There is no such nucleus.")

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/session")
    def session() -> Any:
        standing = store.standing()
        own = {name: [one for key, one in decisions.items() if key in ranks] for name, decisions in standing.items()}
        mine = own.get(g.reviewer, [])
        return {
            "title": queue.title,
            "reviewer": g.reviewer,
            "total": len(ranks),
            "decided": len(mine),
            "changed": sum(one.label != one.was for one in mine),
            "blind": blind,
            "reviewers": {name: len(decisions) for name, decisions in own.items()},
            "agreement": agreement(standing),
        }

    @app.get("/api/undecided")
    def undecided() -> Any:
        """From a rank onwards, and then from the start."""
        start = min(max(request.args.get("from", 0, int), 0), len(ranks))
        count = min(max(request.args.get("count", 1, int), 1), _MOST_AT_ONCE)
        order = chain(range(start, len(ranks)), range(start))
        return list(islice((rank for rank in order if store.label(g.reviewer, queue.keys[rank]) is None), count))

    @app.get("/api/nuclei/<int:rank>")
    def nucleus(rank: int) -> Any:
        item = queue.item(checked(rank))
        described = {"rank": rank, "key": item.key, "label": item.label, "choices": item.choices, "place": item.place}
        try:
            shots = camera.shots(item, close_only="close" in request.args)
        except (HistolinkError, OSError) as error:
            shots = {"problem": f"Its picture cannot be shown: {error}"}
        evidence = None if blind else queue.evidence(rank)
        return described | shots | {"decision": store.label(g.reviewer, item.key), "evidence": evidence}

    @app.post("/api/decisions")
    def decide() -> Any:
        body, decisions = request.get_json(), []
        try:
            for key, label in body["labels"].items():
                # A key, unlike a rank, means the same nucleus to a page that was opened before a restart.
                item = queue.item(checked(ranks.get(key)))
                if label not in (*item.choices, NOT_A_NUCLEUS):
                    abort(400, "That is not one of its classes.")
                # Enter in a tab that was left open must not take back a decision that it never showed.
                if "seen" in body and (decided := store.label(g.reviewer, key)) not in (body["seen"][key], label, None):
                    abort(409, f"Not saved: in another tab you called {item.place} {decided}. Check, and decide again.")
                decisions.append(Decision(key, item.label, label))
        except AttributeError, KeyError, TypeError:
            abort(400, "It needs labels, by nucleus.")
        store.decide(g.reviewer, decisions, blind=blind or body.get("blind") is True)
        return {}

    @app.post("/api/undo")
    def undo() -> Any:
        return [ranks[key] for key in store.undo(g.reviewer, ranks)]

    return app
