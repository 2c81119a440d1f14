"""torchvision's Faster R-CNN on one ResNet feature map, at a fixed scale."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from histolink.segment.engine import SURE_BOX

STRIDE = 16
RATIOS = (1.0, 0.5, 2.0)
NMS = 0.5

_STAGES = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3")
_WIDTH = 256
_IMAGENET_MEAN, _IMAGENET_SD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
_LEAST_OBJECTNESS = 0.05
_CANDIDATES, _PROPOSALS = 25, 4
"""For each cell that could fit: the anchors that go into the first suppression, and the proposals that come out."""


class Network(nn.Module):
    """It calls the stages itself, since torchvision's transform would rescale each tile by its size."""

    def __init__(self, backbone: str, anchors: Sequence[int]) -> None:
        super().__init__()
        resnet = models.get_model(backbone, weights=None, zero_init_residual=True)
        self.resnet = nn.Sequential()
        for name in _STAGES:
            self.resnet.add_module(name, getattr(resnet, name))
        neck = nn.Conv2d(resnet.layer4[0].conv1.in_channels, _WIDTH, 1)
        self.rcnn = FasterRCNN(
            neck,
            num_classes=2,
            rpn_anchor_generator=AnchorGenerator((tuple(anchors),), (RATIOS,)),
            rpn_post_nms_top_n_train=300,
            box_batch_size_per_image=64,
            box_score_thresh=SURE_BOX,
            box_nms_thresh=NMS,
        )

    def features(
        self, pictures: Tensor, precision: AbstractContextManager[Any] | None = None
    ) -> tuple[ImageList, dict[str, Tensor]]:
        """Of N x height x width x RGB grey levels, whose sides are multiples of `STRIDE`."""
        mean, sd = (torch.tensor(own, device=pictures.device) for own in (_IMAGENET_MEAN, _IMAGENET_SD))
        batch = ((pictures - mean) / sd).permute(0, 3, 1, 2)
        with precision or nullcontext():
            maps = self.rcnn.backbone(self.resnet(batch))
        return ImageList(batch, [batch.shape[2:]] * len(batch)), {"0": maps.float()}

    @torch.inference_mode()
    def detect(self, picture: Tensor, most_cells: int) -> tuple[Tensor, Tensor]:
        """Boxes and scores. torchvision's caps are for photographs, so they are set anew: one call at a time."""
        rpn, heads = self.rcnn.rpn, self.rcnn.roi_heads
        rpn.score_thresh = _LEAST_OBJECTNESS
        rpn._pre_nms_top_n["testing"] = _CANDIDATES * most_cells
        rpn._post_nms_top_n["testing"] = heads.detections_per_img = _PROPOSALS * most_cells
        images, maps = self.features(picture[None])
        [found], _ = heads(maps, rpn(images, maps)[0], images.image_sizes)
        return found["boxes"], found["scores"]
