"""Fitting a detector: scale and anchors from the data, then the shared training loop."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_ray.methods.detectors.samples import Reservoir, Sample
from wsod_ray.methods.detectors.views import particle_view, photo_view
from wsod_ray.methods.labeller import loaded, weights_of
from wsod_ray.methods.particles.network import STRIDE, pretrained
from wsod_ray.methods.particles.self_training import TARGET_SIGMA, WINDOW
from wsod_ray.methods.training import Trainer
from wsod_ray.records import Array, Model
from wsod_ray.settings import Settings

RCNN_WINDOW = 4  # diameters
INNER = slice(2, -2)  # of a window's cells; the outer ones see mostly padding


def fit_detector(
    reservoir: Reservoir,
    facts: Mapping[str, Any],
    settings: Settings,
    trainer: Trainer,
    start: Mapping[str, Array] | None = None,
) -> Model:
    """`start`: the weights of an earlier round."""
    network: nn.Module
    if settings.method == "dense":
        network, batch_loss = pretrained(settings.backbone), _dense_loss
    else:
        from wsod_ray.methods.detectors.rcnn import build_rcnn

        network, batch_loss = build_rcnn(settings, facts, pretrained=not start), _rcnn_loss
    if start:
        loaded(network, start, "network")
    network.to(trainer.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    shared = trainer.shared(network)
    batch = settings.train_batch or (48 if settings.method == "dense" else 8 if "diameter" in facts else 4)

    def loss() -> Tensor:
        return batch_loss(shared, reservoir.draw(batch), facts, trainer.device)

    trainer.fit(settings.method, network, loss, settings.steps, settings.learning_rate, resumable=True)
    threshold = (
        min(0.5, facts["source_threshold"])
        if settings.targets == "soft"
        else 0.4
        if settings.method == "dense"
        else 0.5
    )
    return Model(weights_of(network=network), threshold, dict(facts), settings.as_dict())


def _dense_loss(
    network: Callable[[Tensor], Tensor], samples: list[Sample], facts: Mapping[str, Any], device: torch.device
) -> Tensor:
    """A small Gaussian on each centre, as in the default labeller's self-training."""
    axis = (torch.arange(0, WINDOW, STRIDE) + 0.5)[INNER]
    pixels, targets, weights = [], [], []
    with torch.autocast(device.type, enabled=False):
        for sample in samples:
            view, known = particle_view(sample, WINDOW)
            x, y = ((view.boxes[:, :2] + view.boxes[:, 2:]) / 2)[:, :, None, None].unbind(1)
            bumps = torch.exp(-((axis - x).square() + (axis[:, None] - y).square()) / (2 * TARGET_SIGMA**2))
            target = F.pad(bumps * view.scores[:, None, None], (0, 0, 0, 0, 0, 1)).amax(0)
            pixels.append(view.pixels)
            targets.append(target)
            weights.append((known[::STRIDE, ::STRIDE][INNER, INNER] | (target > 0.05)) * (1 + 2 * target))
    inputs, target, weight = (torch.stack(parts).to(device) for parts in (pixels, targets, weights))
    return 5 * F.binary_cross_entropy_with_logits(network(inputs)[:, INNER, INNER], target, weight)


def _rcnn_loss(
    network: Callable[..., Any], samples: list[Sample], facts: Mapping[str, Any], device: torch.device
) -> Tensor:
    images, targets = [], []
    with torch.autocast(device.type, enabled=False):  # the network chooses its own precision, part by part
        for sample in samples:
            view, known = (
                particle_view(sample, RCNN_WINDOW * facts["working_diameter"])
                if "diameter" in facts
                else photo_view(sample)
            )
            size = view.boxes.new_tensor(known.shape[::-1])
            centres, sides = (view.boxes[:, :2] + view.boxes[:, 2:]) / 2, view.boxes[:, 2:] - view.boxes[:, :2]
            kept = ((centres > 0) & (centres < size) & (sides > 1)).all(1).nonzero()[:, 0]
            target = {
                "boxes": view.boxes[kept],
                "labels": view.classes[kept] + 1,
                "scores": view.scores[kept],
                "known": known,
            }
            if facts["masks"]:
                target["masks"] = (view.instances == kept[:, None, None] + 1).byte()
            images.append(view.pixels.to(device))
            targets.append({name: values.to(device) for name, values in target.items()})
        return torch.stack(list(network(images, targets).values())).sum()
