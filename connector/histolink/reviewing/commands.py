"""`review`: serves the page, and carries the decisions into datasets and scores."""

import getpass
import ipaddress
import logging
import socket
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from histolink.errors import InputError, needing
from histolink.learn.audit.folder import SUMMARY
from histolink.options import AnyPath, as_classes, as_paths
from histolink.platforms.relabel import Relabel
from histolink.results.files import csv_bytes
from histolink.results.folder import RUN
from histolink.results.new_folder import held, new_folder
from histolink.reviewing.borderline import Borderline
from histolink.reviewing.dataset_export import export_dataset
from histolink.reviewing.pictures import Camera
from histolink.reviewing.queue import Verdict
from histolink.reviewing.result_update import export_results, update_scores
from histolink.reviewing.revalidated import Revalidated
from histolink.reviewing.store import DATABASE, Store
from histolink.runs import Run

DEFAULT_PORT = 8765

_log = logging.getLogger(__name__)


def _queue(folder: Path, slides: AnyPath | Iterable[AnyPath], *, everything: bool = False) -> Revalidated | Borderline:
    if (folder / SUMMARY).is_file():
        return Revalidated(folder, next(iter(as_paths(slides)), None), everything=everything)
    if (folder / RUN).is_file():
        return Borderline(folder, as_paths(slides), everything=everything)
    raise InputError(f"{folder} is neither a revalidation folder nor a result folder")


def _listening(host: str, port: int | None) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, None)[0][0]
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port or DEFAULT_PORT}: {error}; give another --host or --port"
        ) from error


def review(
    folder: AnyPath,
    *,
    reviewers: str | Sequence[str] = (),
    host: str = "127.0.0.1",
    port: int | None = None,
    blind: bool = False,
    everything: bool = False,
    slides: AnyPath | Iterable[AnyPath] = (),
    progress: bool = False,
) -> None:
    """Serve the review page for a revalidation folder or a result folder, until interrupted.

    It prints a link for each reviewer. The options are those of `histolink review`.
    """
    with needing("review", "review"):
        from waitress.server import create_server

        from histolink.reviewing.server import create_app
    folder, names = Path(folder), [name.strip() for name in as_classes(reviewers)] or [getpass.getuser()]
    if not all(names):
        raise InputError("--reviewer needs a name")
    queue = _queue(folder, slides, everything=everything)
    if not queue.keys:
        raise InputError(f"no nucleus in {folder} is flagged or borderline; --all reviews every one")
    with (
        held(folder, ".histolink-review-lock"),
        closing(Store(folder)) as store,
        closing(Camera(queue)) as camera,
        _listening(host, port) as listener,
    ):
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        shown = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        tokens = {name: store.token(name) for name in names}
        app = create_app(queue, store, camera, tokens, {host, "localhost", address} if is_local else None, blind=blind)
        if not is_local:
            _log.warning("The page is open to the network, and is not encrypted: anyone with a link sees the pictures.")
        origin = f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"
        links = "".join(f"\n{name}: {origin}/#{token}" for name, token in tokens.items())
        # Not through the log, which a program may keep, and -q silences.
        print(f"{len(queue.keys):,} nuclei to review. Each decision is saved at once; Ctrl+C stops.{links}", flush=True)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        create_server(app, sockets=[listener], threads=8, max_request_body_size=1 << 16).run()


def _verdicts(folder: Path) -> dict[str, Verdict]:
    if not (folder / DATABASE).is_file():
        raise InputError(f"nobody has reviewed {folder} yet")
    with closing(Store(folder)) as store:
        verdicts, split = store.verdicts()
    changed = sum(own.label != own.was for own in verdicts.values())
    _log.info("%s labels changed and %s confirmed.", f"{changed:,}", f"{len(verdicts) - changed:,}")
    if split:
        _log.warning("Reviewers are evenly split over %s nuclei, which stay as they were.", f"{len(split):,}")
    return verdicts


def review_export(folder: AnyPath, output: AnyPath, *, slides: AnyPath | Iterable[AnyPath] = ()) -> Path:
    """Write the decisions as a new dataset folder. The reviewed one is not changed."""
    queue, verdicts = _queue(Path(folder), slides), _verdicts(Path(folder))
    if isinstance(queue, Revalidated) and queue.dataset.resolve() in (
        Path(output).resolve(),
        *Path(output).resolve().parents,
    ):
        raise InputError("--export must lie outside the reviewed dataset")
    with new_folder(Path(output), "corrections") as copy:
        if isinstance(queue, Revalidated):
            export_dataset(queue.dataset, verdicts, copy)
        else:
            export_results(Path(folder), queue, verdicts, copy)
        rows = [{"nucleus": key, **own._asdict(), "reviewers": list(own.reviewers)} for key, own in verdicts.items()]
        (copy / "corrections.csv").write_bytes(csv_bytes(("nucleus", *Verdict._fields), rows))
    _log.info("Dataset: %s", output)
    return Path(output)


def review_apply(results: AnyPath, *, progress: bool = False) -> Run:
    """Put the decisions into a result folder's cell files, scores and report."""
    if not (Path(results) / RUN).is_file():
        raise InputError(f"{results} is not a result folder; --export gives a dataset's scores before and after")
    return update_scores(Path(results), _verdicts(Path(results)), progress=progress)


def relabels_in(folder: Path, dataset: AnyPath | None) -> list[Relabel]:
    return _queue(folder, [dataset] if dataset else []).relabels(_verdicts(folder))
