"""A fit's own picks, read in the light of the presence labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wsod_ray.methods.particles.atlas import Atlas, grown, sample
from wsod_ray.methods.particles.cam import dense_cam, peaks
from wsod_ray.methods.particles.network import DIAMETER, ParticleNet
from wsod_ray.methods.particles.suppression import suppress
from wsod_ray.methods.thresholds import MARGIN, best_in_each

SURE_LOGIT = -0.25
DOUBT_LOGITS = 2.5  # below sure, a pick is left out of training for this far, and only then taken as false
SOFT, SHIFT, TEMP, BESTMIN = 2, 0.0, 1.0, 0.5
FLOOR_LOGIT = -8.0


@dataclass(frozen=True)
class SortedPicks:
    """Positions (N, 2) as x, y in atlas pixels, best first. heights: (N,) the target at each sure pick, in 0..1."""

    sure: Tensor
    heights: Tensor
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
    best = torch.from_numpy(best_in_each(*(each.cpu().numpy() for each in (present, positions, logits)))).to(
        logits.device
    )
    best = best[best >= 0]
    if not len(best):
        return SortedPicks(positions[:0], logits[:0], positions[:0], positions)
    weak, typical = logits[best].quantile(logits.new_tensor([0.1, 0.5]))
    high = typical.clamp(max=SURE_LOGIT)
    low = high - DOUBT_LOGITS
    sure = (in_present & (logits >= high)) | (unanswered & (logits >= typical))
    sure[best[logits[best] > low]] = True
    # A pick that outscores most true ones, against its label, is more likely a particle that somebody missed.
    doubtful = ~sure & (logits > torch.where(in_present, low, torch.where(unanswered, weak.clamp(min=low), typical)))
    heights = torch.ones_like(logits)
    if SOFT:
        heights = (logits - high + SHIFT).div(TEMP).sigmoid()
        heights[best] = heights[best].clamp(min=BESTMIN)
        sure = (
            sure | (doubtful & ~(in_absent & ~in_present))
            if SOFT == 1
            else sure | (unanswered & (logits > low)) | (doubtful & in_present)
        )
        doubtful &= ~sure
    return SortedPicks(positions[sure], heights[sure], positions[doubtful], positions[~sure & ~doubtful])
