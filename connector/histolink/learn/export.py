"""Writes a trained network as a model folder: ONNX in full precision and in 8 bits, and its settings."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import Tensor, nn

from histolink.arrays import Pixels
from histolink.learn.crops import GRID, MPP, SIDE, Example, random_batch
from histolink.learn.network import RAY_UNIT, StarNet
from histolink.learn.training import INK_UNIT
from histolink.segment import builtin
from histolink.slides.light import BALANCED_WHITE

# Chosen on the development sets and on training fields held out for the purpose.
_THRESHOLD = 0.55
_RAY_MARGIN = 0.4
_MAX_OVERLAP = 0.4


class _Deployed(nn.Module):
    """Rays come out channels-last, as the 8-bit kernels make them, so that nothing is transposed."""

    def __init__(self, network: StarNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, ink: Tensor) -> tuple[Tensor, Tensor]:
        logit, rays = self.network(ink)
        return logit, rays.permute(0, 2, 3, 1)


def _take_pixels(model: onnx.ModelProto) -> None:
    """Put the conversion from 8-bit pixels inside the graph, where 8-bit kernels can skip it."""
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array(1 / INK_UNIT, np.float32), "pixel_scale"))
    graph.initializer.append(numpy_helper.from_array(np.array(BALANCED_WHITE, np.uint8), "pixel_zero"))
    graph.input[0].CopyFrom(helper.make_tensor_value_info("pixels", TensorProto.UINT8, [1, "height", "width", 3]))
    graph.node.insert(0, helper.make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]))
    graph.node.insert(1, helper.make_node("DequantizeLinear", ["planes", "pixel_scale", "pixel_zero"], ["ink"]))


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, crops: Pixels) -> None:
        inks = (crops.astype(np.float32).transpose(0, 3, 1, 2) - BALANCED_WHITE) / INK_UNIT
        self._feeds = ({"ink": ink[None]} for ink in inks)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


def _quantise(source: Path, target: Path, crops: Pixels) -> None:
    pixel_range = {"scale": np.array(1 / INK_UNIT, np.float32), "zero_point": np.array(BALANCED_WHITE, np.uint8)}
    quantization.quantize_static(
        source,
        target,
        _Calibration(crops),
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        # 7-bit weights cannot overflow on processors without VNNI, so all give the same nuclei.
        reduce_range=True,
        calibrate_method=quantization.CalibrationMethod.Percentile,
        extra_options={"CalibPercentile": 99.999, "TensorQuantOverrides": {"ink": [pixel_range]}},
    )


def export(network: StarNet, examples: Sequence[Example], folder: Path) -> None:
    """`examples` supply the crops that set the 8-bit ranges."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        full, small = Path(scratch, builtin.FULL_PRECISION), Path(scratch, builtin.EIGHT_BIT)
        torch.onnx.export(
            _Deployed(network).eval(),
            (torch.zeros(1, 3, SIDE, SIDE),),
            full,
            input_names=["ink"],
            output_names=["logit", "rays"],
            dynamic_axes={
                "ink": {2: "height", 3: "width"},
                "logit": {2: "rows", 3: "columns"},
                "rays": {1: "rows", 2: "columns"},
            },
            opset_version=17,
            dynamo=False,
        )
        _quantise(full, small, random_batch(np.random.default_rng(0), examples, 200).pixels)
        for path in (full, small):
            model = onnx.load(path)
            _take_pixels(model)
            onnx.save(model, folder / path.name)
    settings = {
        "format_version": builtin.FORMAT_VERSION,
        "mpp": MPP,
        "grid": GRID,
        "ray_unit": RAY_UNIT,
        "ray_margin": _RAY_MARGIN,
        "threshold": _THRESHOLD,
        "max_overlap": _MAX_OVERLAP,
    }
    (folder / builtin.SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
