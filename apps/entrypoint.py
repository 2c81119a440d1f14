"""The container's entry point. A task is started with no arguments, and a job with its whole command line."""

import sys

from histolink.cli import main

if __name__ == "__main__":
    is_task = not any(word.startswith("--cytomine_") for word in sys.argv[1:])
    raise SystemExit(main(["cytomine", "task" if is_task else "job", *sys.argv[1:]]))
