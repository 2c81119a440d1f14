"""`export`: a StarDist model as ONNX, which then runs without TensorFlow."""

import logging
from pathlib import Path

from histolink.errors import InputError, needing
from histolink.learn.record import carry_over
from histolink.options import AnyPath
from histolink.results.new_folder import new_folder
from histolink.segment.loading import engine_for, find_model
from histolink.segment.model_folder import write_settings
from histolink.segment.stardist import EXPORTED, StarDistEngine

_log = logging.getLogger(__name__)


def export(model: AnyPath, output: AnyPath, *, model_mpp: str | float | None = None, progress: bool = False) -> Path:
    """Write a 2D StarDist model, given by name or folder, as a new model folder for `model=`."""
    found = find_model("stardist", model, model_mpp)
    if not isinstance(engine := engine_for(found), StarDistEngine):
        raise InputError(f"{model} is exported already")
    with needing("export", "stardist"):
        import tf2onnx
    with new_folder(Path(output)) as folder:
        tf2onnx.convert.from_function(
            engine.function, engine.function.input_signature, opset=17, output_path=str(folder / EXPORTED)
        )
        write_settings(folder, "stardist", **engine.settings)
        carry_over(found.path, folder)
    _log.info("Model: %s", output)
    return Path(output)
