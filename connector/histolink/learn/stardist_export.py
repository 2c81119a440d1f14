"""`export`: a StarDist model as ONNX, which then runs without TensorFlow."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from histolink.errors import InputError, needing
from histolink.learn.record import carry_over
from histolink.options import AnyPath
from histolink.results.new_folder import new_folder
from histolink.segment.loading import engine_for, find_model
from histolink.segment.model_folder import write_settings
from histolink.segment.stardist import EXPORTED, StarDistEngine

_log = logging.getLogger(__name__)


def _as_onnx(engine: StarDistEngine) -> bytes:
    """Keras upsamples by repeating, for which ONNX Runtime leaves its fast layout. It keeps it for a fixed resize."""
    with needing("export", "stardist"):
        import onnx
        import tensorflow
        import tf2onnx
        from tensorflow import keras
    pool = list(engine.model.config.unet_pool)

    def resized(maps: Any) -> Any:
        return tensorflow.image.resize(maps, tensorflow.shape(maps)[1:3] * pool, "nearest")

    def swap(layer: Any) -> Any:
        if not isinstance(layer, keras.layers.UpSampling2D):
            return layer
        return keras.layers.Lambda(resized, layer.compute_output_shape)

    function = engine.function_of(keras.models.clone_model(engine.model.keras_model, clone_function=swap))
    network, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=17)
    network.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 1, *pool], np.float32), "pool"))
    for node in network.graph.node:
        if node.op_type == "Resize":
            node.input[1:] = ["", "pool"]
            del node.attribute[:]
            modes = {"coordinate_transformation_mode": "asymmetric", "mode": "nearest", "nearest_mode": "floor"}
            node.attribute.extend(onnx.helper.make_attribute(*mode) for mode in modes.items())
    # ONNX Runtime would warn about each constant that is now unused.
    used = {name for node in network.graph.node for name in node.input}
    for constant in [own for own in network.graph.initializer if own.name not in used]:
        network.graph.initializer.remove(constant)
    return bytes(network.SerializeToString())


def export(model: AnyPath, output: AnyPath, *, model_mpp: str | float | None = None, progress: bool = False) -> Path:
    """Write a 2D StarDist model, given by name or folder, as a new model folder for `model=`."""
    found = find_model("stardist", model, model_mpp)
    if not isinstance(engine := engine_for(found), StarDistEngine):
        raise InputError(f"{model} is exported already")
    with new_folder(Path(output)) as folder:
        (folder / EXPORTED).write_bytes(_as_onnx(engine))
        write_settings(folder, "stardist", **engine.settings)
        carry_over(found.path, folder)
    _log.info("Model: %s", output)
    return Path(output)
