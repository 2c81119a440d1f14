"""DeepHit, with pycox's loss: the likelihood of the interval in which the event falls, plus a ranking term."""

import copy
import os

import numpy as np
import platformdirs
import torch
from torch import Tensor, nn

from histolink.arrays import Array
from histolink.learn.folds import assign_folds
from histolink.outcome.survival.curves import Arrays

_WIDTHS = (256, 128, 64)
_INTERVALS = 20
_BATCH, _MOST_EPOCHS, _PATIENCE = 128, 150, 12
_MOST_VALIDATION = 2000


def fit_deephit(inputs: Array, time: Array, event: Array, times: Array, seed: int) -> Arrays:
    """A fifth of the patients decide when it stops."""
    # On import, pycox makes a folder for datasets inside its own installation, which may be read-only.
    os.environ.setdefault("PYCOX_DATA_DIR", platformdirs.user_cache_dir("pycox"))
    from pycox.models.loss import DeepHitSingleLoss

    torch.manual_seed(seed)
    ends = np.linspace(0, times[-1], _INTERVALS + 1)
    event, places = event & (time <= ends[-1]), time / ends[1]
    # A censored patient has lived through the intervals up to the nearest end.
    intervals = np.where(event, np.floor(places), places.round() - 1).clip(0, _INTERVALS - 1).astype(np.int64)
    columns = torch.tensor(inputs, dtype=torch.float32), torch.tensor(intervals), torch.tensor(event)
    linear = [nn.Linear(*pair) for pair in zip((inputs.shape[1], *_WIDTHS), (*_WIDTHS, _INTERVALS), strict=True)]
    network = nn.Sequential(
        *(part for layer in linear[:-1] for part in (layer, nn.ReLU(), nn.Dropout(0.4))), linear[-1]
    )
    nn.init.constant_(linear[-1].bias, -2.5)
    criterion, optimiser = (
        DeepHitSingleLoss(alpha=0.5, sigma=0.25),
        torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=0.1),
    )

    def loss_on(rows: Array) -> Tensor:
        own, interval, happened = (column[rows] for column in columns)
        outlives = (interval[:, None] < interval) | ((interval[:, None] == interval) & ~happened)
        loss: Tensor = criterion(network(own), interval, happened.float(), (outlives & happened[:, None]).float())
        return loss

    rng, is_validation = np.random.default_rng(seed), assign_folds(event, None, 5, seed) == 0
    validation = rng.permutation(np.flatnonzero(is_validation))[:_MOST_VALIDATION]
    best, lowest, best_epoch = network.state_dict(), np.inf, 0
    for epoch in range(_MOST_EPOCHS):
        network.train()
        shuffled = rng.permutation(np.flatnonzero(~is_validation))
        for rows in np.array_split(shuffled, -(-len(shuffled) // _BATCH)):
            optimiser.zero_grad()
            loss_on(rows).backward()
            optimiser.step()
        network.eval()
        with torch.no_grad():
            if (loss := loss_on(validation).item()) < lowest:
                best, lowest, best_epoch = copy.deepcopy(network.state_dict()), loss, epoch
        if epoch - best_epoch >= _PATIENCE:
            break
    network.load_state_dict(best)
    arrays = {"elapsed": ((times - ends[:-1, None]) / ends[1]).clip(0, 1)}
    for number, layer in enumerate(linear):
        arrays |= {f"weight{number}": layer.weight.detach().numpy().T, f"bias{number}": layer.bias.detach().numpy()}
    return arrays
