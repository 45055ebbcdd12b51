"""A fit's own picks, read in the light of the presence labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wsod_ray.methods.particles.atlas import Atlas, grown, inside, sample
from wsod_ray.methods.particles.cam import dense_cam, peaks
from wsod_ray.methods.particles.network import DIAMETER, ParticleNet
from wsod_ray.methods.particles.suppression import suppress

MARGIN = 0.2  # diameters; people call a patch present when part of a particle shows
SURE_LOGIT = -0.25
DOUBT_LOGITS = 2.5  # below sure, a pick is left out of training for this far, and only then taken as false
FLOOR_LOGIT = -8.0
LEAST_TOP = 0.15  # unseen background scores higher than the fit's own, so no patch counts as lower than this


@dataclass(frozen=True)
class SortedPicks:
    """Positions (N, 2) as x, y in atlas pixels, best first."""

    sure: Tensor
    doubtful: Tensor
    false: Tensor

    def hard_negatives(self, per_sure: int) -> Tensor:
        return self.false[: max(100, per_sure * len(self.sure))]


def sort_picks(folded: ParticleNet, atlas: Atlas, views: int) -> SortedPicks:
    """Trust confident picks in present patches, and the best one of each. Elsewhere, ask more of a pick."""
    _, positions, logits = peaks(dense_cam(folded, atlas.pixels[None], views), FLOOR_LOGIT)
    kept = suppress(positions.cpu().numpy(), logits.cpu().numpy(), 0.6 * DIAMETER)
    positions, logits = positions[kept], logits[kept]
    present = grown(atlas.patches[atlas.present], MARGIN * DIAMETER)
    in_present, in_absent = (
        sample(atlas.area_of(patches).float(), positions[None, None]).flatten() > 0.5
        for patches in (present, atlas.patches[~atlas.present])
    )
    unanswered = ~in_present & ~in_absent
    best = best_in_each(present, positions, logits)
    best = best[best >= 0]
    if not len(best):
        return SortedPicks(positions[:0], positions[:0], positions)
    weak, typical = logits[best].quantile(logits.new_tensor([0.1, 0.5]))
    high = typical.clamp(max=SURE_LOGIT)
    low = high - DOUBT_LOGITS
    sure = (in_present & (logits >= high)) | (unanswered & (logits >= typical))
    sure[best[logits[best] > low]] = True
    # A pick that outscores most true ones, against its label, is more likely a particle that somebody missed.
    doubtful = ~sure & (logits > torch.where(in_present, low, torch.where(unanswered, weak.clamp(min=low), typical)))
    return SortedPicks(positions[sure], positions[doubtful], positions[~sure & ~doubtful])


def best_in_each(patches: Tensor, positions: Tensor, scores: Tensor) -> Tensor:
    """For patches (B, 4), the index of the best of positions (N, 2) inside, or -1. -> (B,)."""
    order = positions[:, 1].argsort()
    bands = torch.searchsorted(positions[order, 1].contiguous(), patches[:, 1::2].contiguous()).tolist()
    order, positions, scores = order.cpu(), positions.cpu(), scores.cpu()
    best = []
    for patch, (first, last) in zip(patches.cpu(), bands, strict=True):
        near = order[first:last]
        near = near[inside(positions[near], patch)]
        best.append(int(near[scores[near].argmax()]) if len(near) else -1)
    return torch.tensor(best, device=patches.device, dtype=torch.long)


def choose_threshold(atlas: Atlas, positions: Tensor, scores: Tensor, diameter: float) -> float:
    """The score at which "a patch holds a pick" agrees best with the answers, by F1.

    The fit has seen these answers, so a whole range of thresholds agrees equally. A soft decision finds its middle.
    """
    margin = MARGIN * diameter
    patches = torch.where(atlas.present[:, None], grown(atlas.patches, margin), grown(atlas.patches, -margin))
    tops = torch.cat([scores, scores.new_zeros(1)])[best_in_each(patches, positions, scores)]
    thresholds = torch.linspace(0.05, 0.95, 91, device=scores.device)
    called = torch.sigmoid(2 * (tops.clamp(min=LEAST_TOP).logit(1e-3) - thresholds.logit()[:, None]))
    f1 = 2 * called[:, atlas.present].sum(1) / (called.sum(1) + atlas.present.sum())
    return round(float(thresholds[f1.argmax()]), 2)
