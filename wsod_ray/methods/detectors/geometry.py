"""A detector's working scale and anchors, from the boxes that it will learn."""

from typing import Any

import numpy as np

from wsod_ray.records import Array
from wsod_ray.units import Diameter

PARTICLE_DIAMETERS = {"dense": 20, "faster-rcnn": 32, "mask-rcnn": 32}  # working pixels; `dense` has its network's
TYPICAL_BOX = 112  # working pixels
PHOTO_SIDES = (256, 800)
STRIDES = (8, 16, 32)
ANCHORS_PER_STRIDE = 2


def detector_facts(
    method: str, classes: list[str], source_threshold: float, diameter: Diameter | None, sides: Array
) -> dict[str, Any]:
    """sides: (N, 2) of boxes, in diameters; or without one, in sides of a square with their photo's area."""
    facts = {"classes": classes, "masks": method == "mask-rcnn", "source_threshold": source_threshold}
    return facts | ({"diameter": vars(diameter)} | _for_particles(method, sides) if diameter else _for_photos(sides))


def _for_particles(method: str, sides: Array) -> dict[str, Any]:
    working = PARTICLE_DIAMETERS[method]
    sizes = np.unique((working * np.quantile(np.sqrt(sides.prod(1)), [0.15, 0.85])).round())
    return {"working_diameter": working, "anchors": {"8": sizes.tolist()}, "aspect_ratios": [1.0]}


def _for_photos(sides: Array) -> dict[str, Any]:
    sizes = np.sqrt(sides.prod(1))
    side = int(np.clip(TYPICAL_BOX / np.median(sizes), *PHOTO_SIDES))
    levels = np.quantile(side * sizes, np.linspace(0.05, 0.95, len(STRIDES) * ANCHORS_PER_STRIDE)).round().clip(min=8)
    anchors = dict(zip(map(str, STRIDES), levels.reshape(len(STRIDES), -1).tolist(), strict=True))
    ratios = np.quantile(sides[:, 1] / sides[:, 0], [0.15, 0.5, 0.85]).round(2)
    return {"photo_side": side, "anchors": anchors, "aspect_ratios": ratios.tolist()}
