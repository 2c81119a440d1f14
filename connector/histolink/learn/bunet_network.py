"""BU-Net: dense blocks in a U, with gated skip connections. Without those two, it is the plain U-Net."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTHS = (32, 64, 96, 128)
_DENSE_LAYERS = 3


def _layer(inputs: int, outputs: int, size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _plain_block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_layer(inputs, outputs), _layer(outputs, outputs))


class _DenseBlock(nn.Module):
    """Each layer sees the outputs of all those before it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        growth = outputs // 2
        self.entry = _layer(inputs, growth, 3 if inputs < growth else 1)
        self.layers = nn.ModuleList(_layer(growth * depth, growth) for depth in range(1, _DENSE_LAYERS + 1))
        self.transition = _layer(growth * (_DENSE_LAYERS + 1), outputs, 1)

    def forward(self, features: Tensor) -> Tensor:
        features = self.entry(features)
        for layer in self.layers:
            features = torch.cat([features, layer(features)], dim=1)
        merged: Tensor = self.transition(features)
        return merged


class _Gate(nn.Module):
    """Lets the coarser level decide how much of each skipped feature gets through."""

    def __init__(self, skipped: int, coarse: int) -> None:
        super().__init__()
        self.own, self.context = nn.Conv2d(skipped, skipped, 1), nn.Conv2d(coarse, skipped, 1, bias=False)

    def forward(self, skipped: Tensor, coarse: Tensor) -> Tensor:
        return skipped * torch.sigmoid(self.own(skipped) + functional.interpolate(self.context(coarse), scale_factor=2))


class BUNet(nn.Module):
    """Maps optical density to a logit for background, inside and rim."""

    def __init__(self, *, is_plain: bool) -> None:
        super().__init__()
        block = _plain_block if is_plain else _DenseBlock
        self.down = nn.ModuleList(block(*pair) for pair in pairwise((3, *_WIDTHS)))
        pairs = list(pairwise(_WIDTHS))[::-1]
        self.gates = nn.ModuleList([] if is_plain else (_Gate(*pair) for pair in pairs))
        self.up = nn.ModuleList(block(own + coarse, own) for own, coarse in pairs)
        self.head = nn.Conv2d(_WIDTHS[0], 3, 1)

    def forward(self, density: Tensor) -> Tensor:
        skips = [self.down[0](density)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for level, block in enumerate(self.up):
            skipped = self.gates[level](skips.pop(), features) if self.gates else skips.pop()
            features = block(torch.cat([skipped, functional.interpolate(features, scale_factor=2)], dim=1))
        logits: Tensor = self.head(features)
        return logits


class Deployed(nn.Module):
    """Takes channels last, and gives probabilities."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, density: Tensor) -> Tensor:
        return torch.softmax(self.network(density.permute(0, 3, 1, 2)), dim=1)
