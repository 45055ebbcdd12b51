"""Where a round thing of the known size could be centred, before anything is learned.

Presence labels cannot tell a particle's centre from its rim, or from the gaps in a cluster: each is a perfect sign
of presence. Left alone, a classifier settles on any of them, by the luck of its seed. The size settles it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_ray.methods.particles.atlas import Atlas, sample
from wsod_ray.methods.particles.network import DIAMETER

BINNING = 2
REACH = 9  # of a template, in binned pixels
SIZES = (0.5, 0.7, 1.0, 1.3)  # diameters; a protein's dense core is smaller than its box, and users misjudge sizes


def _templates() -> Iterator[Tensor]:
    """Bright discs and rings, each (2 * REACH + 1) squared, with zero mean and unit norm."""
    axis = torch.arange(-REACH, REACH + 1.0) * BINNING
    for size in SIZES:
        radius = torch.hypot(axis, axis[:, None]) / (size * DIAMETER / 2)
        support = radius <= 1.3
        disc, ring = torch.sigmoid((0.9 - radius) * 10), torch.exp(-0.5 * ((radius - 0.8) / 0.15) ** 2)
        for shape in (disc, ring) if size >= 0.7 else (disc,):
            centred = (shape - shape[support].mean()) * support
            yield centred / centred.norm()


def roundness(atlas: Atlas) -> Tensor:
    """(H, W) response to the template, bright or dark, that best sets the present patches apart.

    Scaled so that the best response in a present patch is 1 on average.
    """
    binned = F.avg_pool2d(atlas.pixels[None, None], BINNING, ceil_mode=True)[0, 0]
    size = [side + 2 * REACH for side in binned.shape]
    spectrum = torch.fft.rfft2(binned, size)
    best, best_lead = binned, -torch.inf
    for template in _templates():
        response = torch.fft.irfft2(spectrum * torch.fft.rfft2(template.to(binned.device), size), size)
        response = response[REACH:-REACH, REACH:-REACH]
        for signed in (response, -response):
            tops = sample(signed, ((atlas.best_spots(signed, BINNING) + 0.5) / BINNING)[:, None, None]).flatten()
            lead = float(tops[atlas.present].mean() - tops[~atlas.present].mean())
            if lead > best_lead:
                best, best_lead = signed / tops[atlas.present].mean().clamp(min=1e-6), lead
    enlarged = F.interpolate(best[None, None], scale_factor=BINNING, mode="bilinear")
    return enlarged[0, 0, : atlas.pixels.shape[0], : atlas.pixels.shape[1]]
