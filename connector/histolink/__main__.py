import gc
import sys

from histolink.cli import main

_OBJECTS_AT_START = 150_000


def run() -> int:
    """For a process of its own. The libraries' objects last until it ends, so sweeping them is wasted time."""
    usual = gc.get_threshold()

    def once_started(phase: str, _: object) -> None:
        if phase == "stop":
            gc.callbacks.remove(once_started)
            gc.freeze()
            gc.set_threshold(*usual)

    gc.set_threshold(_OBJECTS_AT_START)
    gc.callbacks.append(once_started)
    try:
        return main()
    finally:
        # torch's extensions print pages of leaks if their objects are not collected at exit.
        if "torch" in sys.modules:
            gc.unfreeze()
        else:
            gc.freeze()


if __name__ == "__main__":
    raise SystemExit(run())
