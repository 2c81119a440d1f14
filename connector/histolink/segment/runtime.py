"""Running a network with ONNX Runtime."""

import logging
from pathlib import Path

import numpy as np
import onnxruntime

from histolink.arrays import Array

_GPU_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider")

_log = logging.getLogger(__name__)


def gpu_providers() -> list[str]:
    return [name for name in _GPU_PROVIDERS if name in onnxruntime.get_available_providers()]


class Network:
    """Maps one picture to its outputs. `smallest` is a picture that it takes, and `threads` share each one."""

    def __init__(self, path: Path, smallest: Array, threads: int) -> None:
        if "CUDAExecutionProvider" in (gpus := gpu_providers()):
            # Finds the CUDA libraries where pip has installed them.
            onnxruntime.preload_dlls()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # An idle thread that spins takes a core from the tiles that are being read or measured.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A planned block for each tile shape would pile up; the arena alone reuses memory.
        options.enable_mem_pattern = False
        # A graph can name files to be read with it. They are sought under this path, where there can be none.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.resolve()))
        self._session = onnxruntime.InferenceSession(path.read_bytes(), options, [*gpus, "CPUExecutionProvider"])
        self._input, self._smallest = self._session.get_inputs()[0].name, smallest
        # A network for other pictures fails now, and not in the middle of a slide.
        self(smallest)
        self.device: str = self._session.get_providers()[0]
        if gpus and self.device not in gpus:
            _log.warning("ONNX Runtime found no usable GPU; its plain CPU package would be faster")

    def __call__(self, picture: Array) -> list[Array]:
        return [output[0] for output in self.on_batch(picture[None])]

    def on_batch(self, pictures: Array) -> list[Array]:
        return list(self._session.run(None, {self._input: pictures}))

    def release(self) -> None:
        """The arena shrinks only at the end of a run."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._session.run(None, {self._input: self._smallest[None]}, options)


def padded(picture: Array, multiple: int) -> Array:
    """Mirrored at the right and bottom, up to sides that a network's strides divide."""
    rows, columns = (-side % multiple for side in picture.shape[:2])
    return np.pad(picture, [(0, rows), (0, columns), (0, 0)], "reflect") if rows or columns else picture
