"""What the trainers on torch share."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from histolink.arrays import Array
from histolink.segment.model_folder import WEIGHTS, loading


def save_weights(network: nn.Module, folder: Path) -> None:
    (folder / WEIGHTS).write_bytes(save({name: tensor.contiguous() for name, tensor in network.state_dict().items()}))


def load_weights[Net: nn.Module](network: Net, folder: Path) -> Net:
    with loading(folder):
        network.load_state_dict(load_file(folder / WEIGHTS))
    return network


def frozen_copy[Net: nn.Module](network: Net) -> Net:
    return copy.deepcopy(network).cpu().eval().requires_grad_(False)


def to_onnx(network: nn.Module, example: Tensor, path: Path, axes: dict[str, dict[int, str]]) -> None:
    """`axes` names the input and then the outputs, each with the axes whose size may vary."""
    first, *outputs = axes
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (example,),
            path,
            input_names=[first],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


class TorchTrainer:
    """Subclasses set the optimisers."""

    optimisers: Sequence[torch.optim.Optimizer]

    def __init__(self, network: nn.Module) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        self.network = network.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        if self.device == "cuda":
            self._has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            self._has_bfloat16 = self.device == "cpu" and torch.cpu._is_avx512_bf16_supported()

    def half_precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device, torch.bfloat16, enabled=self._has_bfloat16)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def descend(self, loss: Tensor, rate: float) -> float:
        self.network.zero_grad()
        loss.backward()
        self.share_gradients()
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
        return loss.item()

    def share_gradients(self) -> None:
        """For optimisers that hold views of the weights."""

    def save(self, path: Path) -> None:
        torch.save([part.state_dict() for part in (self.network, *self.optimisers)], path)

    def restore(self, path: Path) -> None:
        states = torch.load(path, map_location=self.device, weights_only=True)
        for part, state in zip((self.network, *self.optimisers), states, strict=True):
            part.load_state_dict(state)


def mean_where(values: Tensor, is_known: Tensor) -> Tensor:
    return (values * is_known).sum() / is_known.sum().clamp(min=1)
