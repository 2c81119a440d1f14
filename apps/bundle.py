"""Builds the image, and from it a bundle of each app to upload to Cytomine's App Engine. Needs Docker."""

import argparse
import subprocess
import tempfile
import zipfile
from pathlib import Path

import yaml

from descriptors import namespace, task_descriptor
from histolink import __version__
from histolink.platforms.cytomine.apps import APPS, App

ROOT = Path(__file__).parents[1]


def bundle(app: App, output: Path, *, gpu: bool) -> Path:
    name, tag = f"{namespace(app)}-{__version__}", f"{namespace(app).replace('.', '/')}:{__version__}"
    descriptor = task_descriptor(app)
    descriptor["configuration"]["resources"]["gpus"] = int(gpu)
    dockerfile = ROOT / "docker" / f"{'gpu' if gpu else 'cpu'}.Dockerfile"
    subprocess.run(["docker", "build", "-f", dockerfile, "-t", tag, ROOT], check=True)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        image, draft = Path(scratch, f"{name}.tar"), Path(scratch, f"{name}.zip")
        subprocess.run(["docker", "save", "-o", image, tag], check=True)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("descriptor.yml", yaml.safe_dump(descriptor, sort_keys=False))
            archive.write(image, image.name)
        return draft.replace(output / draft.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("dist"))
    parser.add_argument("--gpu", action="store_true")
    arguments = parser.parse_args()
    for app in APPS.values():
        print(bundle(app, arguments.output, gpu=arguments.gpu))
