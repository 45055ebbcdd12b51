"""The connected regions of a class activation map."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from wsod_ray.methods.masks import EIGHT_CONNECTED

GRID = 64  # CAMs and masks are compared on this many cells along each side of an image


def regions_of(cam: Tensor, threshold: float) -> Tensor:
    """(h, w) -> (R, h, w) bool: the 8-connected regions above `threshold`."""
    parts, count = ndimage.label((cam > threshold).cpu().numpy(), EIGHT_CONNECTED)
    return torch.from_numpy(parts == np.arange(1, count + 1)[:, None, None]).to(cam.device)


def boxes_of(masks: Tensor) -> Tensor:
    """(N, h, w) bool, none empty -> (N, 4) half-open boxes in fractions of the image. No loop, unlike torchvision's."""
    sides = [hits.byte() for hits in (masks.any(1), masks.any(2))]
    starts = [hits.argmax(1) / hits.shape[1] for hits in sides]
    ends = [1 - hits.flip(1).argmax(1) / hits.shape[1] for hits in sides]
    return torch.stack([*starts, *ends], 1)
