"""The training loop of the built-in network."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from histolink.arrays import Pixels
from histolink.learn.crops import Example, random_batch
from histolink.learn.network import RAY_UNIT, StarNet
from histolink.slides.light import BALANCED_WHITE

INK_UNIT = 64.0
_BATCH = 12
_RATE = 4e-3
_CHECKPOINT_EVERY = 500


def to_ink(pixels: Pixels) -> Tensor:
    """The network's input for a batch of balanced pictures: zero on glass, like its own padding."""
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2).float() - BALANCED_WHITE) / INK_UNIT


def star_loss(logits: Tensor, rays: Tensor, true_centredness: Tensor, true_rays: Tensor, is_ihc: Tensor) -> Tensor:
    logits = logits[:, 0].float()
    entropy = functional.binary_cross_entropy_with_logits(logits, true_centredness, reduction="none")
    # Only points near a centre can become a nucleus, so only their rays are trained.
    central = true_centredness > 0.5
    predicted, wanted = rays.permute(0, 2, 3, 1)[central].float() * RAY_UNIT, true_rays[central]
    size = wanted.mean(dim=1) + 1
    # Dividing by size makes a small nucleus count about as much as a large one.
    weight = true_centredness[central] ** 2 / size
    ray_error = ((predicted - wanted).abs().mean(dim=1) / size * weight).sum() / (weight.sum() + 1e-3)
    # In IHC a missed nucleus is most often a pale negative one, and inflates the score, so it costs more.
    miss_cost = 1 + true_centredness * torch.where(is_ihc, 1.3, 0.2)[:, None, None]
    return (entropy * miss_cost).mean() + 0.6 * ray_error


def _as_matrix(weight: Tensor) -> Tensor:
    """A view of a channels-last convolution weight, since Muon updates matrices only."""
    return weight.permute(0, 2, 3, 1).flatten(1)


def train(examples: Sequence[Example], steps: int, checkpoint: Path, seed: int = 0) -> StarNet:
    """Train from scratch, or carry on from `checkpoint` where it exists."""
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    half_precision = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    network = StarNet().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    hidden = [weight for weight in network.parameters() if weight.ndim == 4][1:-2]
    matrices = [_as_matrix(weight.detach()) for weight in hidden]
    others = [weight for weight in network.parameters() if all(weight is not other for other in hidden)]
    optimisers = [
        torch.optim.Muon(matrices, _RATE, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, _RATE, weight_decay=0.01),
    ]
    parts = [network, *optimisers]
    done = 0
    if checkpoint.exists():
        done, states = torch.load(checkpoint, map_location=device)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    progress = tqdm(range(done, steps), initial=done, total=steps, unit="step", mininterval=10)
    for step in progress:
        pixels, _, *targets = random_batch(np.random.default_rng([seed, step]), examples, _BATCH)
        with torch.autocast(device, torch.bfloat16, enabled=half_precision):
            outputs = network(to_ink(pixels).to(device))
        loss = star_loss(*outputs, *(torch.from_numpy(target).to(device) for target in targets))
        network.zero_grad()
        loss.backward()
        for matrix, weight in zip(matrices, hidden, strict=True):
            matrix.grad = _as_matrix(weight.grad)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / 100, 1 - step / steps)
            optimiser.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        if (step + 1) % _CHECKPOINT_EVERY == 0 or step + 1 == steps:
            unfinished = checkpoint.with_suffix(".part")
            torch.save((step + 1, [part.state_dict() for part in parts]), unfinished)
            unfinished.replace(checkpoint)
    trained: StarNet = network.cpu().eval()
    return trained
