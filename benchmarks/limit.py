"""Where a slide's time goes on one core, beside the least that this machine could take."""

import cProfile
import pstats
import tempfile
import time
import timeit
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.utils.flop_counter import FlopCounterMode

import histolink
from histolink.learn.builtin_network import StarNet
from histolink.results import slide_files
from histolink.slides.opening import open_slide
from histolink.slides.view import View

_STEPS = {
    "the network": ("runtime.py", "on_batch"),
    "reading and decoding": ("tiff_pixels.py", "read"),
    "measuring": ("measure.py", "measure_colours"),
    "GeoJSON": ("geojson.py", "add"),
    "Parquet": ("parquet.py", "flush"),
}


def operations_per_pixel() -> float:
    """Less those of the rays, which are computed only at nuclei."""
    with FlopCounterMode(display=False) as counter:
        StarNet().eval()(torch.zeros(1, 3, 256, 256))
    return (counter.get_total_flops() - sum(counter.get_flop_counts()["StarNet.rays"].values())) / 256**2


def operations_per_second(side: int = 1024) -> float:
    """Of a product of 8-bit matrices, on one core."""
    rng = np.random.default_rng(0)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["c"])],
        "product",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, [side, side])],
        [helper.make_tensor_value_info("c", TensorProto.INT32, [side, side])],
        [numpy_helper.from_array(rng.integers(-64, 64, (side, side), np.int8), "b")],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session, given = (
        onnxruntime.InferenceSession(model.SerializeToString(), options),
        rng.integers(0, 256, (side, side), np.uint8),
    )
    return 2 * side**3 / min(timeit.repeat(lambda: session.run(None, {"a": given}), number=1, repeat=50))


def limits(path: Path) -> None:
    """`path` is a slide that is all tissue."""
    with open_slide(path) as slide:
        view, started = View(slide, slide.mpp, 0.5), time.perf_counter()
        for box in view.extent.split(1024):
            view.sample(box)
        decoding = time.perf_counter() - started
    each, rate = operations_per_pixel(), operations_per_second()
    network = each * view.extent.width * view.extent.height / rate
    print(f"limit: {each:,.0f} operations a pixel at {rate / 1e9:.0f} billion a second take {network:.2f} s")
    print(f"... and decoding each tile once {decoding:.2f} s")
    # The profiler sees one thread.
    in_turn = mock.patch.object(slide_files, "in_background", lambda: nullcontext(lambda step: step()))
    for _ in range(2):
        with in_turn, tempfile.TemporaryDirectory(dir=path.parent) as out, cProfile.Profile() as profile:
            histolink.prelabel(path, out, marker="er", all_tumour=True, workers=1)
    stats = pstats.Stats(profile)
    print(f"a warm run on one core: {stats.total_tt:.2f} s")
    for name, step in _STEPS.items():
        seconds = sum(own[3] for (file, _, function), own in stats.stats.items() if (Path(file).name, function) == step)
        print(f"... {name}: {seconds:.2f} s")
