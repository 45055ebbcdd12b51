"""The small network behind the default labeller: the stem and first stage of a ResNet."""

import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from wsod_ray.errors import InputError
from wsod_ray.methods.backbones import create_backbone

DIAMETER = 20  # working pixels across a particle; the network sees 43, about two diameters
STRIDE = 4  # cell (i, j) is centred on pixel (4i, 4j)
REACH = 24  # pixels beyond which nothing affects a cell, rounded up to whole cells
CROP = 33  # the side of a crop that shrinks to one cell when nothing is padded
WIDTH = 64


class ParticleNet(nn.Module):
    """(N, 1, H, W) flattened pixels -> (N, ceil(H / 4), ceil(W / 4)) float32 logits: a class activation map.

    With `padded` off, a (N, 1, CROP, CROP) crop gives its central cell alone, for a quarter of the work.
    """

    def __init__(self, padded: bool = True) -> None:
        super().__init__()
        self.padded = padded
        stem = nn.Conv2d(1, WIDTH, 7, stride=2, padding=3, bias=False)
        stage = [nn.Conv2d(WIDTH, WIDTH, 3, padding=int(padded), bias=False) for _ in range(4)]
        self.layers = nn.ModuleList(nn.Sequential(conv, nn.BatchNorm2d(WIDTH)) for conv in [stem, *stage])
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        features = F.max_pool2d(self.layers[0](pixels), 3, stride=2, padding=1).relu()
        for first, second in (self.layers[1:3], self.layers[3:5]):
            shortcut = features if self.padded else features[..., 2:-2, 2:-2]
            features = second(first(features).relu_()).add_(shortcut).relu_()
        with torch.autocast(pixels.device.type, enabled=False):  # bf16 logits would tie, and coarsen the centres
            logits: Tensor = self.head(features.permute(0, 2, 3, 1).float())[..., 0]
        return logits

    def on(self, device: torch.device) -> Self:
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def folded(self, dtype: torch.dtype) -> Self:
        """A frozen copy for inference on pixels of `dtype`, with batch norm folded into the convolutions."""
        network = copy.deepcopy(self).eval()
        fused = (fuse_conv_bn_eval(*layer.children()).to(dtype) for layer in network.layers)  # type: ignore[type-var, arg-type]
        network.layers = nn.ModuleList(fused)
        return network.on(self.head.weight.device).requires_grad_(False)


def pretrained(backbone: str) -> ParticleNet:
    """A ParticleNet that starts from the first layers of a timm ResNet-18 or ResNet-34."""
    source = create_backbone(backbone, pretrained=True, in_chans=1)
    network = ParticleNet()
    prefixes = [("", 1), ("layer1.0.", 1), ("layer1.0.", 2), ("layer1.1.", 1), ("layer1.1.", 2)]
    try:
        for layer, (prefix, number) in zip(network.layers, prefixes, strict=True):
            for part, kind in zip(layer.children(), ("conv", "bn"), strict=True):
                part.load_state_dict(source.get_submodule(f"{prefix}{kind}{number}").state_dict())
    except (AttributeError, RuntimeError) as error:
        raise InputError(
            f"the default preset needs a plain ResNet-18 or ResNet-34, not {backbone}; --preset paper takes any"
        ) from error
    nn.init.zeros_(network.head.weight)  # no random first preference that training would then reinforce
    nn.init.zeros_(network.head.bias)
    return network
