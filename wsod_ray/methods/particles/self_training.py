"""The later stages of the default fit, which learn from the picks of the first."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_ray.methods.particles.atlas import Atlas, grown, sample
from wsod_ray.methods.particles.augment import choose, random_windows, uniform
from wsod_ray.methods.particles.gaussian import masked
from wsod_ray.methods.particles.network import CROP, DIAMETER, STRIDE, ParticleNet
from wsod_ray.methods.particles.picks import SortedPicks
from wsod_ray.methods.thresholds import MARGIN
from wsod_ray.methods.training import Trainer

WINDOW = 49
BATCH = 48
TARGET_SIGMA = 3.0  # pixels
OWN_AREA = 12  # pixels around a pick in which no other particle can be centred
PRESENT_BACKGROUND_WEIGHT = 0.3  # a present patch may still hide particles that the picks missed
RATE = 2e-3
JUDGE_BATCH = (64, 32)  # crops of sure picks and of false ones
JUDGE_SIGMA = 4.0  # pixels of offset over which the judge's target falls


def fit_to_picks(
    network: ParticleNet, atlas: Atlas, picks: SortedPicks, trainer: Trainer, stage: str, steps: int
) -> None:
    """Fit the dense map to a small Gaussian on each sure pick."""
    distance = _distance_to_nearest(picks.sure, atlas.pixels)
    target = torch.exp(-distance.square() / (2 * TARGET_SIGMA**2))
    weight = torch.where(
        atlas.area_of(grown(atlas.patches[atlas.present], MARGIN * DIAMETER)), PRESENT_BACKGROUND_WEIGHT, 1.0
    )
    weight[distance < OWN_AREA] = 1
    weight[(_distance_to_nearest(picks.doubtful, atlas.pixels) < DIAMETER / 2) & (distance > 2 * STRIDE)] = 0
    weight *= 1 + 2 * target
    hard = picks.hard_negatives(1)

    def loss() -> Tensor:
        patches = choose(atlas.patches, BATCH // 4)
        anywhere = torch.lerp(patches[:, :2], patches[:, 2:], uniform(0, 1, BATCH // 4, 2, like=patches))
        centres = torch.cat([choose(picks.sure, BATCH // 2), choose(hard, BATCH // 4), anywhere])
        windows, points = random_windows(atlas.pixels, centres + uniform(-8, 8, BATCH, 2, like=centres), WINDOW)
        inner = slice(2, -2)  # the outer cells see mostly padding
        cells = points[:, ::STRIDE, ::STRIDE][:, inner, inner]
        logits = network(windows)[:, inner, inner]
        return 5 * F.binary_cross_entropy_with_logits(logits, sample(target, cells), sample(weight, cells))

    trainer.fit(stage, network, loss, steps, RATE)


def _distance_to_nearest(positions: Tensor, like: Tensor) -> Tensor:
    """(H, W) pixels to the nearest of positions (N, 2); large beyond OWN_AREA."""
    height, width = like.shape
    axis = torch.arange(-OWN_AREA, OWN_AREA + 1, device=like.device)
    x, y = positions[:, :, None, None].unbind(1)
    columns, rows = (x.long() + axis).clamp(0, width - 1), (y.long() + axis[:, None]).clamp(0, height - 1)
    distances = torch.hypot(columns + 0.5 - x, rows + 0.5 - y).flatten()
    far = like.new_full((height * width,), 100.0)
    return far.scatter_reduce_(0, (rows * width + columns).flatten(), distances, "amin").view(height, width)


def fit_judge(network: ParticleNet, atlas: Atlas, picks: SortedPicks, trainer: Trainer, steps: int) -> ParticleNet:
    """A copy of the classifier for masked crops, whose score falls as the mask leaves the particle.

    A classifier that has never seen a mask gives the optimiser gradients that lead it astray.
    """
    judge = ParticleNet(padded=False).on(trainer.device)
    judge.load_state_dict(network.state_dict())
    hard = picks.hard_negatives(3)

    def loss() -> Tensor:
        chosen = torch.cat([choose(picks.sure, JUDGE_BATCH[0]), choose(hard, JUDGE_BATCH[1])])
        crops, points = random_windows(atlas.pixels, chosen + 1.5 * torch.randn_like(chosen), CROP)
        masks = CROP / 2 + 2.5 * torch.randn_like(chosen)
        sigmas = DIAMETER / 2 * uniform(-0.8, 0.2, len(chosen), 1, 1, 1, like=chosen).exp()
        corner, right, down = points[:, 0, 0], points[:, 0, 1], points[:, 1, 0]
        in_atlas = corner + (masks[:, :1] - 0.5) * (right - corner) + (masks[:, 1:] - 0.5) * (down - corner)
        target = torch.exp(-(in_atlas - chosen).square().sum(1) / (2 * JUDGE_SIGMA**2))
        target[JUDGE_BATCH[0] :] = 0
        return F.binary_cross_entropy_with_logits(judge(masked(crops, masks, sigmas)).flatten(), target)

    trainer.fit("mask judge", judge, loss, steps, RATE)
    return judge
