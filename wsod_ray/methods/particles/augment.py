"""Random views of an atlas, for training."""

import math

import torch
from torch import Tensor

from wsod_ray.methods.particles.atlas import sample, window_points

ZOOM = 0.1  # the largest log of the zoom
GAIN = 0.3  # the largest log of the gain
NOISE = 0.2  # the largest added noise, where the local contrast is about 1


def uniform(low: float, high: float, *shape: int, like: Tensor) -> Tensor:
    return torch.empty(shape, device=like.device).uniform_(low, high)


def choose(rows: Tensor, count: int) -> Tensor:
    """`count` of rows (N, ...), with replacement."""
    return rows[torch.randint(len(rows), (count,), device=rows.device)]


def random_windows(pixels: Tensor, centres: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Windows of pixels (H, W) around centres (N, 2), at any angle, mirrored, zoomed and with other contrast.

    Returns the windows (N, 1, side, side), and where their pixels lie in the source (N, side, side, 2).
    """
    count = len(centres)
    angle = uniform(0, 2 * math.pi, count, like=pixels)
    mirror = uniform(-1, 1, count, like=pixels).sign()
    turns = torch.stack([angle.cos(), angle.sin(), -angle.sin() * mirror, angle.cos() * mirror], 1).view(-1, 2, 2)
    points = window_points(centres, side, turns * uniform(-ZOOM, ZOOM, count, 1, 1, like=pixels).exp())
    windows = sample(pixels, points)[:, None]
    gain = uniform(-GAIN, GAIN, count, 1, 1, 1, like=pixels).exp()
    noise = torch.randn_like(windows) * uniform(0, NOISE, count, 1, 1, 1, like=pixels)
    return gain * windows + noise, points
