"""Reviewers' decisions, in SQLite. Rows are only ever added: an undo is a row too."""

import secrets
import sqlite3
import threading
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from histolink.errors import InputError
from histolink.reviewing.queue import Verdict

FORMAT_VERSION = 1
DATABASE = "review.sqlite"

_SCHEMA = """
CREATE TABLE reviewers (name TEXT PRIMARY KEY, token TEXT NOT NULL UNIQUE);
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY, step INTEGER NOT NULL, nucleus TEXT NOT NULL, reviewer TEXT NOT NULL,
    was TEXT NOT NULL, label TEXT NOT NULL, blind INTEGER NOT NULL, time TEXT NOT NULL
);
CREATE TABLE undone (step INTEGER PRIMARY KEY, time TEXT NOT NULL);
CREATE INDEX by_reviewer ON decisions (reviewer, step);
CREATE INDEX by_nucleus ON decisions (nucleus, reviewer);
CREATE VIEW standing AS SELECT * FROM decisions WHERE step NOT IN (SELECT step FROM undone);
""" + "".join(
    f"CREATE TRIGGER no_{verb}_{table} BEFORE {verb} ON {table} BEGIN SELECT RAISE(ABORT, 'it is a record'); END;"
    for table in ("decisions", "undone")
    for verb in ("update", "delete")
)


class Decision(NamedTuple):
    nucleus: str
    was: str
    label: str


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Store:
    def __init__(self, folder: Path) -> None:
        path, self._lock = folder / DATABASE, threading.Lock()
        try:
            # It holds the reviewers' tokens.
            path.touch(0o600)
            self._database = sqlite3.connect(path, check_same_thread=False)
            [version] = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(f"a newer histolink wrote {path}")
            if not version:
                self._database.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
            rows = self._database.execute("SELECT reviewer, nucleus, was, label FROM standing ORDER BY id").fetchall()
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"{path} cannot be used: {error}") from error
        self._standing: dict[str, dict[str, Decision]] = defaultdict(dict)
        for reviewer, *decision in rows:
            self._standing[reviewer][decision[0]] = Decision(*decision)

    def close(self) -> None:
        self._database.close()

    def token(self, reviewer: str) -> str:
        """The same at every start, so that a reviewer's link keeps working."""
        with self._lock, self._database as database:
            database.execute("INSERT OR IGNORE INTO reviewers VALUES (?, ?)", (reviewer, secrets.token_urlsafe(24)))
            return str(database.execute("SELECT token FROM reviewers WHERE name = ?", (reviewer,)).fetchone()[0])

    def label(self, reviewer: str, nucleus: str) -> str | None:
        decision = self._standing.get(reviewer, {}).get(nucleus)
        return decision and decision.label

    def standing(self) -> dict[str, dict[str, Decision]]:
        """By reviewer and nucleus: the latest decision that was not undone."""
        with self._lock:
            return {reviewer: dict(own) for reviewer, own in self._standing.items() if own}

    def decide(self, reviewer: str, decisions: Sequence[Decision], *, blind: bool) -> None:
        """They are on the disk when this returns, and are undone together."""
        with self._lock:
            with self._database as database:
                [step] = database.execute("SELECT coalesce(max(id), 0) + 1 FROM decisions").fetchone()
                rows = [(step, own.nucleus, reviewer, own.was, own.label, blind, _now()) for own in decisions]
                database.executemany("INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", rows)
            self._standing[reviewer].update({own.nucleus: own for own in decisions})

    def undo(self, reviewer: str, queued: Container[str] | None = None) -> list[str]:
        """Take back the reviewer's last step, and return its nuclei."""
        with self._lock:
            with self._database as database:
                last = "SELECT step FROM standing WHERE reviewer = ? ORDER BY step DESC LIMIT 1"
                if (step := database.execute(last, (reviewer,)).fetchone()) is None:
                    return []
                of_step = "SELECT nucleus FROM decisions WHERE reviewer = ? AND step = ? ORDER BY id"
                nuclei = [row[0] for row in database.execute(of_step, (reviewer, *step))]
                if queued is not None and not all(nucleus in queued for nucleus in nuclei):
                    raise InputError("Your last step was on nuclei outside this queue, so it stays. --all queues them.")
                database.execute("INSERT INTO undone VALUES (?, ?)", (*step, _now()))
            earlier = "SELECT nucleus, was, label FROM standing WHERE nucleus = ? AND reviewer = ? ORDER BY id DESC"
            for nucleus in nuclei:
                self._standing[reviewer].pop(nucleus, None)
                if row := database.execute(earlier, (nucleus, reviewer)).fetchone():
                    self._standing[reviewer][nucleus] = Decision(*row)
            return nuclei

    def verdicts(self) -> tuple[dict[str, Verdict], list[str]]:
        """The commonest decision on each nucleus; and the nuclei over which reviewers are evenly split."""
        by_nucleus = defaultdict(list)
        for reviewer, decisions in self.standing().items():
            for decision in decisions.values():
                by_nucleus[decision.nucleus].append((reviewer, decision))
        verdicts, split = {}, []
        for nucleus, own in by_nucleus.items():
            (label, most), *others = Counter(decision.label for _, decision in own).most_common(2)
            if others and others[0][1] == most:
                split.append(nucleus)
            else:
                agreeing = tuple(sorted(reviewer for reviewer, decision in own if decision.label == label))
                verdicts[nucleus] = Verdict(own[-1][1].was, label, agreeing)
        return verdicts, split
