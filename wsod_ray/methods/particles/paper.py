"""The capsid paper's method: on each patch, start at the CAM, optimise a mask, remove the particle, repeat."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_ray.methods.device import autocast
from wsod_ray.methods.labeller import loaded, weights_of
from wsod_ray.methods.particles.atlas import Atlas
from wsod_ray.methods.particles.base import ParticleLabeller, Picks
from wsod_ray.methods.particles.field import Field, standardise
from wsod_ray.methods.particles.gaussian import Walk, anneal, optimise, squared_distances
from wsod_ray.methods.particles.patch_classifier import (
    PATCH,
    PatchClassifier,
    equation_1_peak,
    fit_patch_classifier,
    start_of,
    tile_corners,
)
from wsod_ray.methods.particles.suppression import suppress
from wsod_ray.methods.training import Trainer
from wsod_ray.records import Array, Model
from wsod_ray.settings import Settings

PATCHES_AT_ONCE = {"cpu": 4, "cuda": 64}


class PatchLabeller(ParticleLabeller):
    """Labels an image 224 px at a time, with a classifier of such patches."""

    def __init__(self, model: Model, settings: Settings, device: torch.device) -> None:
        super().__init__(model, settings, device)
        classifier = loaded(PatchClassifier(settings.backbone), model.weights, "classifier")
        self.classifier = classifier.to(device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
        self.chunk = PATCHES_AT_ONCE[device.type]

    @staticmethod
    def working_diameter_for(diameter_px: float) -> float:
        return min(diameter_px, PATCH / 2)

    @staticmethod
    def normalise(field: Field, diameter: float) -> Tensor:
        return standardise(field)

    @staticmethod
    def learn(atlas: Atlas, diameter: float, settings: Settings, trainer: Trainer) -> dict[str, Array]:
        classifier = PatchClassifier(settings.backbone, pretrained=True)
        classifier.to(trainer.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        fit_patch_classifier(classifier, atlas, diameter / 2, trainer, settings.steps)
        return weights_of(classifier=classifier)

    def calibrate(self, atlas: Atlas) -> tuple[float, float | None]:
        """Scores are the classifier's, which was fitted on balanced batches. Labelling the atlas would take hours."""
        return 0.5, None

    def logits(self, patches: Tensor) -> Tensor:
        """(N, 1, 224, 224) -> (N,)."""
        with autocast(self.device, self.settings.precision):
            logits: Tensor = self.classifier(patches)[:, 0]
        return logits

    @abstractmethod
    def pick_in_patches(self, patches: Tensor) -> list[Picks]:
        """Picks on each of (N, 1, 224, 224), in its own pixels."""

    @torch.no_grad()
    def pick(self, batch: Sequence[Field]) -> list[Picks]:
        found = []
        for pixels in (field.pixels for field in batch):
            corners = tile_corners(pixels.shape[1], pixels.shape[0])
            padded = F.pad(pixels, (0, PATCH, 0, PATCH))
            patches = torch.stack([padded[None, y : y + PATCH, x : x + PATCH] for x, y in corners])
            each = [picks for chunk in patches.split(self.chunk) for picks in self.pick_in_patches(chunk)]
            positions = [picks.positions + torch.tensor(at) for picks, at in zip(each, corners, strict=True)]
            found.append(Picks(torch.cat(positions), torch.cat([picks.scores for picks in each])))
        return found


class PaperLabeller(PatchLabeller):
    def __init__(self, model: Model, settings: Settings, device: torch.device) -> None:
        super().__init__(model, settings, device)
        self.radius = self.working_diameter / 2
        self.walk = paper_walk(settings, self.radius)

    def pick_in_patches(self, patches: Tensor) -> list[Picks]:
        threshold = self.settings.stop_threshold
        remaining, searching = patches.clone(), torch.arange(len(patches), device=self.device)
        found: list[list[Tensor]] = [[] for _ in patches]
        for _ in range(self.settings.max_per_patch):
            # Stop where the classifier sees nothing more, ...
            searching = searching[self.logits(remaining[searching]).sigmoid() >= threshold]
            if not len(searching):
                break
            # ... where the CAM has no focus, ...
            cams = self.classifier.cams(remaining[searching])
            focused = cams.amax((1, 2)) > cams.amin((1, 2))
            searching = searching[focused]
            if not len(searching):
                break
            starts = torch.stack([start_of(cam) for cam in cams[focused]])
            ends = optimise(self.logits, remaining[searching], starts, self.walk)
            # ... and where the find, seen alone, is no particle.
            discs = self._discs(patches, ends)
            real = self.logits(remaining[searching] * discs).sigmoid() >= threshold
            remaining[searching] *= ~discs
            searching = searching[real]
            for index, end in zip(searching.tolist(), ends[real], strict=True):
                found[index].append(end)
            if not len(searching):
                break
        return [self._scored(patch[None], ends) for patch, ends in zip(patches, found, strict=True)]

    def _discs(self, patches: Tensor, centres: Tensor) -> Tensor:
        """(N, 1, 224, 224) bool: a particle's area around each of centres (N, 2)."""
        along_x, along_y = squared_distances(patches, centres)
        return along_x + along_y <= self.radius**2

    def _scored(self, patch: Tensor, ends: list[Tensor]) -> Picks:
        """Suppress overlaps, and score each find on the patch (1, 1, 224, 224) with the others masked out."""
        if not ends:
            return Picks(torch.zeros(0, 2), torch.zeros(0))
        centres = torch.stack(ends)
        scores = self._scores(patch, centres).cpu().numpy()
        centres = centres[suppress(centres.cpu().numpy(), scores, self.settings.min_distance * self.working_diameter)]
        return Picks(centres.cpu(), self._scores(patch, centres).cpu())

    def _scores(self, patch: Tensor, centres: Tensor) -> Tensor:
        discs = self._discs(patch, centres)
        return self.logits(patch * (discs | ~discs.any(0))).sigmoid()


def paper_walk(settings: Settings, radius: float) -> Walk:
    steps = settings.iterations
    sigmas = anneal(settings.sigma_max * radius, settings.sigma_min * radius, steps)
    peaks = [equation_1_peak(sigma) for sigma in sigmas]
    rates = [settings.step_size * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]
    return Walk(sigmas, peaks, rates, keep_best_every=10)
