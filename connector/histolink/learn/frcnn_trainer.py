"""Trains the lymphocyte detector. Anchors and proposals where nothing is known teach nothing."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.random import Generator
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from histolink.agreement.truth import Labelled
from histolink.errors import InputError
from histolink.learn.box_crops import BoxCrops, Crop
from histolink.learn.torch_trainer import TorchTrainer, load_weights, save_weights
from histolink.learn.trainer import Course, ramp
from histolink.segment.frcnn_design import FRCNN, Design
from histolink.segment.frcnn_network import NMS, STRIDE, Network
from histolink.segment.model_folder import write_settings

_BATCH = 4
_CELLS_ACROSS = 4.5
_RATE = 1e-4
_IGNORED = -1


def _load_imagenet(network: Network, repository: str) -> None:
    try:
        weights = load_file(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's errors have no common base.
        raise InputError(
            f"the ImageNet weights {repository} cannot be fetched from the Hugging Face hub "
            f"({str(error).strip().partition(chr(10))[0]}): choose another --backbone, or train with --from-scratch"
        ) from error
    network.resnet.load_state_dict({name: weights[name] for name in network.resnet.state_dict()})


def _is_known(boxes: Tensor, known: Tensor) -> Tensor:
    """Whether each box is centred in a known cell of the feature map."""
    xs, ys = ((boxes[:, :2] + boxes[:, 2:]) / 2 / STRIDE).long().clamp(0, len(known) - 1).T
    return known[ys, xs]


def _label_anchors(assign: Any, anchors: list[Tensor], targets: list[dict[str, Tensor]]) -> Any:
    labels, matches = assign(anchors, targets)
    for own, boxes, target in zip(labels, anchors, targets, strict=True):
        own[(own == 0) & ~_is_known(boxes, target["known"])] = _IGNORED
    return labels, matches


class FrcnnTrainer(TorchTrainer):
    def __init__(self, course: Course, fields: Sequence[Labelled], design: Design, imagenet: str | None) -> None:
        """`imagenet` names the backbone's starting weights on the hub."""
        torch.manual_seed(course.seed)
        self._model = network = Network(*design)
        if course.start:
            load_weights(network, course.start.path)
        elif imagenet:
            _load_imagenet(network, imagenet)
        super().__init__(network)
        # A batch is too small to improve on statistics that are already learned.
        network.resnet.train(not (course.start or imagenet))
        rpn = network.rcnn.rpn
        rpn.assign_targets_to_anchors = partial(_label_anchors, rpn.assign_targets_to_anchors)
        self._design, self._mpp, self._rate = design, course.mpp, course.rate or _RATE
        self._crops = BoxCrops(fields, design.mpp, round(_CELLS_ACROSS * design.anchors[0] / STRIDE) * STRIDE)
        self.optimisers = [torch.optim.Adam(network.parameters(), fused=self.device != "mps")]
        self.method = (
            f"Faster R-CNN on {design.backbone} at {design.mpp:.3f} µm per pixel, with anchors of "
            f"{', '.join(map(str, design.anchors))} and NMS at {NMS}: Adam falling from {self._rate:g}, on batches "
            f"of {_BATCH} crops that are turned, flipped, rescaled and recoloured."
        )

    def _target(self, crop: Crop) -> dict[str, Tensor]:
        return {
            "boxes": self.tensor(crop.boxes),
            "labels": self.tensor(np.ones(len(crop.boxes), np.int64)),
            "known": functional.max_pool2d(self.tensor(crop.known).float()[None], STRIDE)[0] > 0,
            "spot": self.tensor(np.tile(crop.spot, 2) + np.array([[-1, -1, 1, 1]]) * self._design.anchors[0] // 2),
        }

    def step(self, rng: Generator, number: int, progress: float) -> float:
        # torchvision samples anchors with torch's own generator.
        torch.manual_seed(int(rng.integers(2**31)))
        crops, rcnn = [self._crops.draw(rng) for _ in range(_BATCH)], self._model.rcnn
        targets = [self._target(crop) for crop in crops]
        images, maps = self._model.features(self.tensor(np.stack([own.pixels for own in crops])), self.half_precision())
        proposals, losses = rcnn.rpn(images, maps, targets)
        # The box on the spot shows a deleted detection even if nothing is proposed there.
        proposals = [
            torch.cat([own[_is_known(own, target["known"])], target["spot"].float()])
            for own, target in zip(proposals, targets, strict=True)
        ]
        losses |= rcnn.roi_heads(maps, proposals, images.image_sizes, targets)[1]
        return self.descend(torch.stack(list(losses.values())).sum(), self._rate * ramp(number, progress))

    def write_model(self, folder: Path, *, is_draft: bool) -> None:
        save_weights(self.network, folder)
        write_settings(folder, FRCNN, self._mpp, **self._design._asdict())
