"""Times the upload of 20,000 nuclei to the tests' stand-in server, by histolink and by the official client."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import shapely

from histolink.platforms.cytomine.credentials import credentials_from
from histolink.platforms.cytomine.frame import acceptable, well_known_text
from histolink.platforms.cytomine.image import Image
from histolink.platforms.cytomine.metadata import Owner
from histolink.platforms.cytomine.project import Project
from histolink.platforms.cytomine.push import push_nuclei
from histolink.platforms.cytomine.record import RecordFile
from histolink.platforms.cytomine.server import Server
from histolink.platforms.reconcile import Plan
from qupath_write import MPP, SIDE, nuclei

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cytomine_support import official_client_install
from fake_cytomine import CURRENT, Cytomine, serve

_COUNT, _LATENCY = 20_000, 0.03
_KEYS = {"public_key": "public-key-of-bot", "private_key": "private-key-of-bot"}
_OFFICIAL = """
import sys, time
from cytomine import Cytomine
from cytomine.models import Annotation, AnnotationCollection

with Cytomine(*sys.argv[1:4], verbose=50):
    started = time.perf_counter()
    collection = AnnotationCollection()
    for location in sys.stdin:
        collection.append(Annotation(location.strip(), int(sys.argv[4]), [int(sys.argv[5])]))
    collection.save()
    print(time.perf_counter() - started)
"""


def run_server(pipe: Connection) -> None:
    """In a process of its own, so that it does not share a client's interpreter."""
    with serve(Cytomine(CURRENT)) as site:
        site.latency = _LATENCY
        image = site.add_image("a.svs", np.broadcast_to(np.uint8(240), (SIDE, SIDE, 3)), MPP[0])
        site.draw(image, shapely.box(0, 0, SIDE, SIDE))
        pipe.send((site.host, site.project["id"], image["id"], site.term("Negative")))
        pipe.recv()
        pipe.send((len(site.annotations) - 1, site.most_in_flight))


def ours(host: str, project: int, *_: int) -> float:
    """All that a sync does with its nuclei: reconcile, check them, record the intent, upload and record the result."""
    cells = nuclei(_COUNT)
    with Server(credentials_from({"host": host, **_KEYS})) as server:
        opened, started = Project(server, project), time.perf_counter()
        [info] = opened.images()
        file = RecordFile(server, Owner.of(info))
        image = Image(opened, info, file.record, MPP, "er")
        plan = Plan(None, image.present, list(image.regions(()).values()), (), "")
        push_nuclei(
            opened, info, file, image, plan.finish(cells, lambda found: acceptable(found, (SIDE, SIDE)), "er", MPP)
        )
        return time.perf_counter() - started


def official(host: str, _: int, image: int, term: int) -> float:
    with tempfile.TemporaryDirectory() as client:
        install = [sys.executable, "-m", "pip", "install", "-q", "--target", client]
        subprocess.run([*install, *official_client_install("4.3.0")], check=True)
        command = [sys.executable, "-c", _OFFICIAL, host, *_KEYS.values(), str(image), str(term)]
        locations = "\n".join(well_known_text(nuclei(_COUNT), SIDE))
        return float(
            subprocess.check_output(command, input=locations, text=True, env=os.environ | {"PYTHONPATH": client})
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    seconds = []
    for upload in (ours, official):
        here, there = multiprocessing.Pipe()
        multiprocessing.Process(target=run_server, args=(there,)).start()
        seconds.append(upload(*here.recv()))
        here.send("stop")
        stored, in_flight = here.recv()
        print(f"{upload.__name__}: {stored:,} annotations in {seconds[-1]:.2f} s, at most {in_flight} requests at once")
    print(f"ratio: {seconds[1] / seconds[0]:.1f}")


if __name__ == "__main__":
    main()
