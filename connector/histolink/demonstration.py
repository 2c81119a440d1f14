"""`demo`: a first run that needs no slides, account or download."""

import json
import tempfile
from pathlib import Path

import numpy as np
import shapely
import skimage.data
from PIL import Image

from histolink.batch import prelabel
from histolink.errors import InputError
from histolink.options import AnyPath
from histolink.results.files import write_atomically
from histolink.runs import Run
from histolink.slides.synthetic import synthetic_tissue, write_pyramid

_MPP = 0.5
_SIZE = (1800, 2800)
_PIECES = (
    ("Tumour", "Tumor", shapely.Point(950, 900).buffer(760), (0.45, 0.25, 0.2, 0.1)),
    ("Control core", "Control", shapely.Point(2300, 1250).buffer(300), (0.05, 0.05, 0.2, 0.7)),
)


def _write_inputs(folder: Path) -> None:
    ys, xs = np.ogrid[: _SIZE[0], : _SIZE[1]]
    pieces = []
    for _, _, shape, shares in _PIECES:
        centre, radius = shape.centroid, shape.bounds[2] - shape.centroid.x - 40
        ripple = 1 - 0.06 * np.sin(3 * np.arctan2(ys - centre.y, xs - centre.x)) ** 2
        pieces.append(synthetic_tissue(np.hypot(xs - centre.x, ys - centre.y) < radius * ripple, _MPP, shares).pixels())
    write_pyramid(folder / "synthetic_ER.tif", np.minimum(*pieces), _MPP, "Synthetic slide: not real tissue")
    features = [
        {
            "type": "Feature",
            "geometry": shape.__geo_interface__,
            "properties": {"name": name, "classification": {"name": kind}},
        }
        for name, kind, shape, _ in _PIECES
    ]
    (folder / "synthetic_ER.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    # The picture states no pixel size; this one fits its nuclei.
    Image.fromarray(skimage.data.immunohistochemistry()).save(folder / "scikit-image_ihc.png", dpi=(25_400 / _MPP,) * 2)
    (folder / "scikit-image_ihc.geojson").write_text(shapely.to_geojson(shapely.box(0, 0, 512, 512)))
    (folder / "slides.csv").write_text("slide,patient,marker\nsynthetic_ER,synthetic,er\nscikit-image_ihc,,none\n")


def demo(output: AnyPath = "histolink-demo", *, progress: bool = False) -> Run:
    """Score a synthetic ER slide with a control core, and outline the nuclei of scikit-image's IHC picture.

    That picture is of colon, stained for a protein outside the nucleus, so it gets no score. The inputs are
    left in `output`/inputs, to try `prelabel` on.
    """
    inputs = Path(output, "inputs")
    with tempfile.TemporaryDirectory() as scratch:
        _write_inputs(Path(scratch))
        contents = {inputs / path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} is not the demo's own file: choose another -o folder")
    inputs.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        if not path.exists():
            write_atomically(path, content)
    slides = [inputs / "synthetic_ER.tif", inputs / "scikit-image_ihc.png"]
    return prelabel(slides, output, rois=inputs, slides_table=inputs / "slides.csv", progress=progress)
