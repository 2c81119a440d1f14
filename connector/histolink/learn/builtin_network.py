"""The built-in network: a small U-Net that predicts StarDist's object probability and rays."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from histolink.arrays import Pixels
from histolink.segment.stars import RAYS
from histolink.slides.light import BALANCED_WHITE

INK_UNIT = 64.0
RAY_UNIT = 8.0
"""Pixels per unit of the ray head, so that a typical nucleus needs outputs near 1."""


def to_ink(pixels: Pixels) -> Tensor:
    """The network's input for a batch of balanced pictures: zero on glass, like its own padding."""
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2).float() - BALANCED_WHITE) / INK_UNIT


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=(size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class StarNet(nn.Module):
    """Maps ink to a probability logit and ray lengths on a grid of 2 pixels.

    Plain convolutions in multiples of 32 channels are what 8-bit CPU kernels run fastest. Strided layers
    have even kernels, which centres each output on the block of pixels that it stands for.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_layer(3, 32, 4, 2), _layer(32, 32))
        self.middle = nn.Sequential(_layer(32, 64, 2, 2), _layer(64, 64))
        self.coarse = nn.Sequential(_layer(64, 96, 2, 2), _layer(96, 96), _layer(96, 96), _layer(96, 64, 1))
        self.middle_up = nn.Sequential(_layer(64, 64), _layer(64, 32, 1))
        self.fine_up = _layer(32, 32)
        self.logit = nn.Conv2d(32, 1, 1)
        self.rays = nn.Conv2d(32, RAYS, 1)
        for head, start in ((self.logit, -2.0), (self.rays, 1.0)):
            assert head.bias is not None
            nn.init.normal_(head.weight, std=0.02)
            nn.init.constant_(head.bias, start)

    def forward(self, ink: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(ink)
        middle = self.middle(fine)
        middle = self.middle_up(middle + functional.interpolate(self.coarse(middle), scale_factor=2.0))
        features = self.fine_up(fine + functional.interpolate(middle, scale_factor=2.0))
        return self.logit(features), self.rays(features)
