"""The command line. Each command is a module that declares its options and calls the Python API."""

import argparse
import logging
import sys
from collections.abc import Sequence

from histolink import __version__
from histolink.cli import (
    agree,
    calibrate,
    cytomine,
    demo,
    diagnose,
    evaluate,
    prelabel,
    prognose,
    qupath,
    rescore,
    revalidate,
    review,
    train,
)
from histolink.cli.console import ConsoleHandler, JsonHandler
from histolink.errors import HistolinkError, SlideError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="histolink",
        description="Finds, classifies and scores nuclei in breast-cancer pathology slides. For research only.",
        epilog="Exit status: 0 all done; 1 some slides failed, or the run was cut short; 2 bad usage or input.",
    )
    parser.add_argument("--version", action="version", version=f"histolink {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (
        demo,
        prelabel,
        qupath,
        cytomine,
        agree,
        calibrate,
        rescore,
        train,
        evaluate,
        revalidate,
        review,
        diagnose,
        prognose,
    ):
        command.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    known, unknown = parser.parse_known_args(arguments)
    options = vars(known)
    if not options.pop("takes_any_words", False) and unknown:
        # Only options are named, since the word after a misspelt one may be a key.
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        parser.error(f"unrecognised {'options: ' + ' '.join(names) if names else 'arguments'}")
    run, quiet = options.pop("run"), options.pop("quiet")
    log, handler = logging.getLogger("histolink"), JsonHandler() if "watch" in options else ConsoleHandler()
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        return int(run(progress=not quiet, **options))
    except HistolinkError as error:
        print(f"histolink: {error}", file=sys.stderr)
        return 1 if isinstance(error, SlideError) else 2
    except OSError as error:
        print(f"histolink: stopped: {error}. Finished work is kept; run again to go on.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("histolink: interrupted. Finished work is kept; run again to go on.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
