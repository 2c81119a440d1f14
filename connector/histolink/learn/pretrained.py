"""ImageNet networks from timm, by name."""

import torch
from torch import Tensor, nn

from histolink.errors import InputError, needing


class Backbone(nn.Module):
    """Takes RGB from 0 to 255 with channels first. `forward` gives pooled features, and `maps` those before pooling."""

    mean: Tensor
    spread: Tensor

    def __init__(self, name: str, *, pretrained: bool = True) -> None:
        super().__init__()
        with needing("a network from timm", "learn"):
            import timm
        name = name.removeprefix("timm/")
        # Only timm's own list is taken, not a path or another repository.
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no network {name!r}")
        try:
            self.network = timm.create_model(name, pretrained=pretrained, num_classes=0)
        except Exception as error:  # The hub's client and timm each have errors of their own.
            raise InputError(f"{name} could not be loaded: {str(error).strip().splitlines()[0]}") from error
        settings = timm.data.resolve_model_data_config(self.network)  # type: ignore[attr-defined, no-untyped-call]
        for own, theirs in (("mean", "mean"), ("spread", "std")):
            self.register_buffer(own, 255 * torch.tensor(settings[theirs])[:, None, None])

    def maps(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.network.forward_features((pixels - self.mean) / self.spread)  # type: ignore[operator]
        return features

    def early_maps(self, pixels: Tensor) -> list[Tensor]:
        """Those at the end of each stage but the last."""
        stages = list(range(len(self.network.feature_info) - 1))  # type: ignore[arg-type]
        maps: list[Tensor] = self.network.forward_intermediates(  # type: ignore[operator]
            (pixels - self.mean) / self.spread, indices=stages, stop_early=True, intermediates_only=True
        )
        return maps

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.network((pixels - self.mean) / self.spread)
        return features
