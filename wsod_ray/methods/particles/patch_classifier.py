"""The paper's classifier: any timm network, fine-tuned on 224 px patches."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_ray.methods.backbones import create_backbone
from wsod_ray.methods.particles.atlas import Atlas, inside, sample, window_points
from wsod_ray.methods.particles.augment import GAIN, choose, uniform
from wsod_ray.methods.training import Trainer

PATCH = 224
BATCH = 16
TILES_TRIED = 8  # of a present area larger than a patch, the most that are scored to find one with a particle


class PatchClassifier(nn.Module):
    """(N, 1, 224, 224) standardised pixels -> (N, 1) float32 logits."""

    def __init__(self, backbone: str, pretrained: bool = False) -> None:
        super().__init__()
        self.network = create_backbone(backbone, pretrained, in_chans=1, num_classes=1)

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.network(pixels.contiguous(memory_format=torch.channels_last))
        return logits.float()


def tile_corners(width: float, height: float) -> list[tuple[int, int]]:
    """x, y of patches that cover an area. The last of a row or column overlaps its neighbour."""
    xs, ys = ([*range(0, round(side) - PATCH, PATCH), max(0, round(side) - PATCH)] for side in (width, height))
    return [(x, y) for y, x in product(ys, xs)]


def fit_patch_classifier(classifier: nn.Module, atlas: Atlas, trainer: Trainer, steps: int, rate: float = 5e-4) -> None:
    order = torch.arange(len(atlas.present), device=trainer.device)

    def tiles(patches: Tensor) -> Tensor:
        """One random (N, 1, 224, 224) tile of each area (N, 4), blank outside the area."""
        slack = (patches[:, 2:] - patches[:, :2] - PATCH).abs() / 2
        centres = (patches[:, :2] + patches[:, 2:]) / 2 + slack * uniform(-1, 1, len(patches), 2, like=patches)
        points = window_points(centres.round(), PATCH)
        return (sample(atlas.pixels, points) * inside(points, patches[:, None, None]))[:, None]

    def likeliest_tile(patch: Tensor) -> Tensor:
        count = min(TILES_TRIED, len(tile_corners(*(patch[2:] - patch[:2]).tolist())))
        candidates = tiles(patch.expand(count, 4))
        if count == 1:
            return candidates[0]
        with torch.no_grad(), torch.autocast(trainer.device.type, enabled=False):
            best = classifier.eval()(candidates).argmax()
        classifier.train()
        return candidates[best]

    def loss() -> Tensor:
        absent, present = (atlas.patches[choose(order[atlas.present == kind], BATCH // 2)] for kind in (False, True))
        pixels = torch.cat([tiles(absent), torch.stack([likeliest_tile(patch) for patch in present])])
        turns, mirror = divmod(int(torch.randint(8, ())), 2)
        pixels = (
            pixels.rot90(turns, (2, 3)).flip([3] * mirror) * uniform(-GAIN, GAIN, BATCH, 1, 1, 1, like=pixels).exp()
        )
        target = (torch.arange(BATCH, device=trainer.device) >= BATCH // 2).float()
        return F.binary_cross_entropy_with_logits(classifier(pixels)[:, 0], target)

    trainer.fit("classifier", classifier, loss, steps, rate)
