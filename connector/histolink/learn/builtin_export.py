"""Writes the built-in network as a model folder: its weights, and ONNX in full precision and in 8 bits."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import Tensor, nn
from torch.nn import functional

from histolink.arrays import Pixels
from histolink.learn.builtin_network import INK_UNIT, RAY_UNIT, StarNet
from histolink.learn.crops import GRID
from histolink.learn.torch_trainer import save_weights, to_onnx
from histolink.segment import builtin
from histolink.segment.model_folder import write_settings
from histolink.slides.light import BALANCED_WHITE

# Chosen on the development sets and on training fields held out for the purpose.
_THRESHOLD = 0.55
_RAY_MARGIN = 0.4
_MAX_OVERLAP = 0.4


def _doubled(planes: Tensor) -> Tensor:
    return torch.cat([planes, planes])


def _fused(layer: nn.Module) -> tuple[Tensor, Tensor]:
    convolution, normalisation, _ = layer.children()
    fused = nn.utils.fuse_conv_bn_eval(convolution, normalisation)  # type: ignore[type-var, arg-type]
    return fused.weight.detach(), fused.bias.detach()  # type: ignore[operator]


class _Enlarging(nn.Module):
    """A 1 x 1 layer whose output is enlarged twofold and added to a finer map.

    ONNX Runtime's own 8-bit resizing is slow. In channels-last memory, computing every channel twice
    repeats each column, and broadcasting repeats each row.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(_doubled(part)) for part in _fused(layer))

    def forward(self, coarse: Tensor, fine: Tensor, rows: int) -> Tensor:
        wide = functional.conv2d(coarse, self.weight, self.bias).relu().permute(0, 2, 3, 1).reshape(rows, 1, -1)
        total = fine.permute(0, 2, 3, 1).reshape(rows, 2, -1) + wide
        return total.reshape(1, 2 * rows, -1, len(self.bias) // 2).permute(0, 3, 1, 2)


class _Deployed(nn.Module):
    """The same function as the trained network, arranged for ONNX Runtime's channels-last 8-bit kernels."""

    def __init__(self, network: StarNet) -> None:
        super().__init__()
        self.network = network
        weight, bias = _fused(network.fine[0])
        # The fast kernels need many channels, so the first layer works on blocks of 2 x 2 pixels.
        by_block = weight.reshape(-1, 3, 2, 2, 2, 2).permute(0, 3, 5, 1, 2, 4).reshape(-1, builtin.BLOCK_CHANNELS, 2, 2)
        self.stem_weight, self.stem_bias = nn.Parameter(by_block), nn.Parameter(bias)
        self.to_middle, self.to_fine = _Enlarging(network.coarse[-1]), _Enlarging(network.middle_up[-1])

    def forward(self, ink: Tensor) -> tuple[Tensor, Tensor]:
        network = self.network
        fine = network.fine[1](functional.conv2d(ink, self.stem_weight, self.stem_bias).relu())
        middle = network.middle(fine)
        middle = network.middle_up[0](self.to_middle(network.coarse[:-1](middle), middle, ink.shape[2] // 4))
        features = network.fine_up(self.to_fine(middle, fine, (ink.shape[2] - 1) // 2))
        return network.logit(features), features.permute(0, 2, 3, 1)


def _take_pixels(model: onnx.ModelProto) -> None:
    """Put the conversion from 8-bit pixels inside the graph, where 8-bit kernels can skip it."""
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array(1 / INK_UNIT, np.float32), "pixel_scale"))
    graph.initializer.append(numpy_helper.from_array(np.array(BALANCED_WHITE, np.uint8), "pixel_zero"))
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info("pixels", TensorProto.UINT8, [1, "height", "width", builtin.BLOCK_CHANNELS])
    )
    # Asking for the shape of `ink` would force it to be computed after all.
    graph.initializer.append(numpy_helper.from_array(np.array([0, 3, 1, 2]), "plane_order"))
    for node in graph.node:
        if node.op_type == "Shape":
            node.CopyFrom(helper.make_node("Gather", ["pixels_shape", "plane_order"], node.output))
    graph.node.insert(0, helper.make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]))
    graph.node.insert(1, helper.make_node("DequantizeLinear", ["planes", "pixel_scale", "pixel_zero"], ["ink"]))
    graph.node.insert(2, helper.make_node("Shape", ["pixels"], ["pixels_shape"]))


def _give_ray_head(model: onnx.ModelProto, head: nn.Conv2d) -> None:
    """Rays are needed only at nuclei, so the graph gives its last features, and the table that maps them."""
    graph, table = model.graph, head.weight.detach().numpy()[:, :, 0, 0].T
    assert head.bias is not None
    constants = head.bias.detach().numpy()
    [last] = [node for node in graph.node if node.output == ["features"]]
    if last.op_type == "DequantizeLinear":
        stored = {own.name: own for own in graph.initializer}
        scale, zero = (numpy_helper.to_array(stored[name]).astype(np.float32) for name in last.input[1:])
        table, constants = table * scale, constants - scale * zero * table.sum(axis=0)
        graph.node.remove(last)
        graph.output[1].name, graph.output[1].type.tensor_type.elem_type = last.input[0], TensorProto.UINT8
    whole = np.vstack([table, constants])[None]
    graph.initializer.append(numpy_helper.from_array(whole, "ray_head"))
    graph.output.append(helper.make_tensor_value_info("ray_head", TensorProto.FLOAT, whole.shape))


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, crops: Pixels) -> None:
        blocks = np.stack([builtin.in_blocks(crop) for crop in crops])
        inks = (blocks.astype(np.float32).transpose(0, 3, 1, 2) - BALANCED_WHITE) / INK_UNIT
        self._feeds = ({"ink": ink[None]} for ink in inks)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


@contextmanager
def _hushed() -> Iterator[None]:
    """The quantiser prints, and would set up the root logger if it found that without a handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)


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


def export(network: StarNet, crops: Pixels, mpp: float, folder: Path) -> None:
    """`crops` set the 8-bit ranges."""
    save_weights(network, folder)
    with tempfile.TemporaryDirectory() as scratch, _hushed():
        full, small = Path(scratch, builtin.FULL_PRECISION), Path(scratch, builtin.EIGHT_BIT)
        outputs = {"logit": {2: "rows", 3: "columns"}, "features": {1: "rows", 2: "columns"}}
        example = torch.zeros(1, builtin.BLOCK_CHANNELS, *builtin.in_blocks(crops[0]).shape[:2])
        to_onnx(_Deployed(network), example, full, {"ink": {2: "height", 3: "width"}, **outputs})
        _quantise(full, small, crops)
        for path in (full, small):
            model = onnx.load(path)
            _take_pixels(model)
            _give_ray_head(model, network.rays)
            onnx.save(model, folder / path.name)
    decoding = {"ray_margin": _RAY_MARGIN, "threshold": _THRESHOLD, "max_overlap": _MAX_OVERLAP}
    write_settings(folder, "builtin", mpp, grid=GRID, ray_unit=RAY_UNIT, **decoding)
