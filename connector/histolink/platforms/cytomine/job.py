"""`cytomine job`: a sync launched by a legacy server, which it keeps told of its status."""

import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from histolink.errors import HistolinkError, InputError
from histolink.platforms.cytomine.apps import parameters_of, parse_value
from histolink.platforms.cytomine.credentials import Login, credentials_from
from histolink.platforms.cytomine.project import Project
from histolink.platforms.cytomine.server import LEGACY, Item, Server
from histolink.platforms.cytomine.sync import ProjectSync, Wishes
from histolink.results.folder import REPORT, SCORES
from histolink.runs import Run

RUNNING, SUCCESS, FAILED = 2, 3, 4
_LONGEST_COMMENT = 255


class _Stopped(BaseException):
    """Not an error of ours, so that no image takes it for its own failure."""


def _as_job_user(server: Server, project: int, software: str | None) -> Server:
    """The router hands us a job's keys. With a person's, a job is made first."""
    if server.generation != LEGACY:
        raise InputError(f"a {server.generation} server has no software jobs: use histolink cytomine sync")
    if server.user.get("algo"):
        return server
    if not (software or "").isdigit():
        raise InputError("--cytomine_id_software is needed to make a job")
    with server:
        job = server.http.json("POST", "job.json", json={"project": project, "software": int(str(software))})["job"]
        keys = server.get(f"user/{job['userJob']}.json")
    origin = server.http.credentials.origin
    return Server(
        credentials_from({"host": origin, "public_key": keys["publicKey"], "private_key": keys["privateKey"]})
    )


class _Job:
    def __init__(self, server: Server) -> None:
        self._server, self._id = server, server.user["job"]
        self._progress = 0

    def report(self, status: int, comment: str, progress: int | None = None) -> None:
        """The whole object is sent, since the server resets whatever is left out."""
        self._progress = self._progress if progress is None else progress
        state = {
            "status": status,
            "progress": self._progress,
            "statusComment": self._server.http.redacted(comment)[:_LONGEST_COMMENT],
        }
        self._server.http.request("PUT", f"job/{self._id}.json", json=self._server.get(f"job/{self._id}.json") | state)

    def attach(self, path: Path) -> None:
        server = self._server

        def stored() -> list[Item]:
            return [item for item in server.collection(f"job/{self._id}/jobdata.json") if item["filename"] == path.name]

        def describe(_: str) -> object:
            return server.http.json(
                "POST", "jobdata.json", json={"job": self._id, "key": path.stem, "filename": path.name}
            )

        def upload(number: int) -> object:
            return server.http.request(
                "POST", f"jobdata/{number}/upload", files={"files[]": (path.name, path.read_bytes())}
            )

        server.create(lambda: [] if stored() else [path.name], describe, path.name)
        number = stored()[0]["id"]
        server.repeat(lambda: upload(number))


@contextmanager
def _stopping_on_signal() -> Iterator[None]:
    """Slurm sends this at the time limit, and kills the job a little later."""

    def stop(*_: object) -> None:
        raise _Stopped

    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _sync(server: Server, job: _Job, project: int, arguments: Mapping[str, str], output: Path) -> Run:
    given: Any = {
        item.id: parse_value(item, arguments[item.id]) for item in parameters_of("job") if item.id in arguments
    }
    choice: Any = {name: given.pop(f"cytomine_id_{name}", ()) for name in ("images", "roi_terms")}
    wishes = Wishes(**{name: given.pop(name) for name in ("push", "whole_tissue", "all_tumour") if name in given})

    def before_region(share: float) -> None:
        job.report(RUNNING, "Finding nuclei", int(99 * share))

    run = ProjectSync(Project(server, project), choice, wishes, given).run(output, before_region)
    for name in (SCORES, REPORT):
        job.attach(output / name)
    return run


def run_job(arguments: Mapping[str, str]) -> Run:
    """`arguments` are the server's and the app's parameters by id, as text."""
    if not arguments.get("cytomine_id_project", "").isdigit():
        raise InputError("--cytomine_id_project must be the number of a project")
    project = int(arguments["cytomine_id_project"])
    login: Login = {
        "host": arguments.get("cytomine_host"),
        "public_key": arguments.get("cytomine_public_key"),
        "private_key": arguments.get("cytomine_private_key"),
    }
    with _as_job_user(Server(credentials_from(login)), project, arguments.get("cytomine_id_software")) as server:
        job = _Job(server)
        try:
            job.report(RUNNING, "Started")
            with _stopping_on_signal(), tempfile.TemporaryDirectory() as output:
                run = _sync(server, job, project, arguments, Path(output))
        except _Stopped:
            job.report(FAILED, "Stopped, probably at the time limit. Finished regions are kept: run it again to go on.")
            raise KeyboardInterrupt from None
        except BaseException as error:
            job.report(FAILED, str(error) if isinstance(error, HistolinkError) else f"{type(error).__name__}: {error}")
            raise
        if run.failures:
            causes = "; ".join(f"{failure.slide}: {failure.error}" for failure in run.failures)
            job.report(
                FAILED, f"{len(run.failures)} of {len(run.failures) + len(run.done)} images failed. {causes}", 100
            )
        else:
            scored = len({row["slide"] for row in run.scores})
            job.report(
                SUCCESS,
                f"Analysed {scored} of {len(run.done)} images" + ": the rest have no region" * (scored < len(run.done)),
                100,
            )
    return run
