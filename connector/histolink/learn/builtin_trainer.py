"""Trains the built-in network."""

from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from histolink.learn.builtin_export import export
from histolink.learn.builtin_network import RAY_UNIT, StarNet, to_ink
from histolink.learn.crops import NARROW, WIDE, random_batch
from histolink.learn.examples import KNOWN, UNKNOWN
from histolink.learn.torch_trainer import TorchTrainer, frozen_copy, load_weights
from histolink.learn.trainer import Course, ramp

_BATCH = 12
_SCRATCH_RATE, _TUNING_RATE = 4e-3, 1e-3
_CALIBRATION_CROPS, _DRAFT_CALIBRATION_CROPS = 200, 12
_HOLD = 0.1
"""How firmly, against a label, the starting model's output is kept where there is none."""


def _ray_error(rays: Tensor, centredness: Tensor, true_rays: Tensor, trust: Tensor) -> Tensor:
    # Only points near a centre can become a nucleus, so only their rays are trained.
    central = centredness > 0.5
    predicted, wanted = rays.permute(0, 2, 3, 1)[central].float() * RAY_UNIT, true_rays[central]
    size = wanted.mean(dim=1) + 1
    # Dividing by size makes a small nucleus count about as much as a large one.
    weight = trust[central] * centredness[central] ** 2 / size
    return ((predicted - wanted).abs().mean(dim=1) / size * weight).sum() / (weight.sum() + 1e-3)


def _as_matrix(weight: Tensor) -> Tensor:
    """A view of a channels-last convolution weight, since Muon updates matrices only."""
    return weight.permute(0, 2, 3, 1).flatten(1)


class BuiltinTrainer(TorchTrainer):
    def __init__(self, course: Course) -> None:
        torch.manual_seed(course.seed)
        super().__init__(StarNet() if course.start is None else load_weights(StarNet(), course.start.path))
        self._course, self._variety = course, NARROW if course.start else WIDE
        self._rate = course.rate or (_TUNING_RATE if course.start else _SCRATCH_RATE)
        # Corrections alone would teach that nuclei are everywhere, as they show almost no background.
        is_partial = course.start and not all(example.is_complete for example in course.examples)
        self._start = frozen_copy(self.network).to(self.device) if is_partial else None
        weights = list(self.network.parameters())
        self._hidden = [weight for weight in weights if weight.ndim == 4][1:-2]
        self._matrices = [_as_matrix(weight.detach()) for weight in self._hidden]
        others = [weight for weight in weights if all(weight is not other for other in self._hidden)]
        self.optimisers = [
            torch.optim.Muon(self._matrices, self._rate, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, self._rate, weight_decay=0.01),
        ]
        self.method = (
            f"Muon and AdamW, falling from {self._rate:g}, on batches of {_BATCH} crops that are turned, flipped, "
            "stretched and recoloured; some are redrawn with invented IHC stains."
        )

    def step(self, rng: Generator, number: int, progress: float) -> float:
        crops = random_batch(rng, self._course.examples, _BATCH, self._course.mpp, self._variety)
        centredness, true_rays, certainty, is_ihc = map(self.tensor, crops[2:])
        ink, is_unknown = to_ink(crops.pixels).to(self.device), certainty == UNKNOWN
        # In IHC a missed nucleus is most often a pale negative one, and inflates the score, so it costs more.
        cost = (1 + centredness * torch.where(is_ihc, 1.3, 0.2)[:, None, None]) * ~is_unknown
        ray_trust = (certainty == KNOWN).float()
        with self.half_precision():
            logits, rays = self.network(ink)
            held = None if self._start is None else self._start(ink)
        if held is not None:
            centredness = torch.where(is_unknown, held[0][:, 0].float().sigmoid(), centredness)
            held_rays = held[1].permute(0, 2, 3, 1).float().clamp(min=0) * RAY_UNIT
            true_rays = torch.where(is_unknown[..., None], held_rays, true_rays)
            cost, ray_trust = cost + _HOLD * is_unknown, ray_trust + _HOLD * is_unknown
        entropy = functional.binary_cross_entropy_with_logits(logits[:, 0].float(), centredness, reduction="none")
        counted = (~is_unknown + _HOLD * is_unknown).sum()
        loss = (entropy * cost).sum() / counted + 0.6 * _ray_error(rays, centredness, true_rays, ray_trust)
        return self.descend(loss, self._rate * ramp(number, progress))

    def share_gradients(self) -> None:
        for matrix, weight in zip(self._matrices, self._hidden, strict=True):
            matrix.grad = _as_matrix(weight.grad)

    def write_model(self, folder: Path, *, is_draft: bool) -> None:
        course, count = self._course, _DRAFT_CALIBRATION_CROPS if is_draft else _CALIBRATION_CROPS
        # The 8-bit ranges must hold for stains that the fields do not show, too.
        variety = WIDE._replace(restained_ihc=self._variety.restained_ihc)
        crops = random_batch(np.random.default_rng(0), course.examples, count, course.mpp, variety)
        export(frozen_copy(self.network), crops.pixels, course.mpp, folder)
