"""What a detector learns from: a run's rows, with truth in place of pseudo-labels where there is any."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from wsod_ray.errors import ImageError, InputError
from wsod_ray.io import rows
from wsod_ray.io.images import Reader
from wsod_ray.io.manifest import Manifest, as_entries
from wsod_ray.io.run import Run
from wsod_ray.io.truth import Truth
from wsod_ray.methods.detectors.geometry import detector_facts
from wsod_ray.records import Marks
from wsod_ray.settings import Settings
from wsod_ray.units import Diameter

if TYPE_CHECKING:
    from wsod_ray.methods.detectors.samples import Sample

SURVEYED_BOXES = 50_000
DOUBT = 0.5  # of the threshold: a pick between this and the threshold is neither object nor background


@dataclass(frozen=True)
class Supervision:
    """run: holds the pseudo-labels. reader: reads its images. diameter: of the particle, if they are particles."""

    run: Run
    reader: Reader
    truth: Truth
    threshold: float
    diameter: Diameter | None

    @property
    def settings(self) -> Settings:
        return self.reader.settings

    def with_settings(self, settings: Settings) -> Self:
        return replace(self, reader=replace(self.reader, settings=settings))

    def marks(self, row: rows.Row) -> Marks | None:
        """None leaves the image out."""
        if row.error or (self.settings.truth_only and row.image not in self.truth.images):
            return None
        if row.image in self.truth.images:
            return self.truth.of(row, self.diameter).as_marks()
        found = row.objects
        likely, counted = found.scores >= DOUBT * self.threshold, found.scores >= self.threshold
        if self.settings.targets == "soft":
            return Marks(found[likely], decoys=found[~likely].centres)
        certain = replace(found[counted], scores=np.ones(counted.sum()))
        return Marks(certain, found.boxes[likely & ~counted], found[~likely].centres)

    def survey(self) -> dict[str, Any]:
        """The detector's facts: its classes, working scale and anchors. Reads no pixels."""
        sides, count, wants_masks = [], 0, self.settings.method == "mask-rcnn"
        for row in self.run.rows():
            if (marks := self.marks(row)) and len(found := marks.objects):
                if wants_masks and found.masks is None:
                    raise InputError(f"mask-rcnn needs masks, and {self.run} has none; label with --masks first")
                unit = self.diameter.in_pixels(row.pixel_size_nm) if self.diameter else (row.width * row.height) ** 0.5
                sides.append((found.boxes[:, 2:] - found.boxes[:, :2]).clip(min=1) / unit)
                if (count := count + len(found)) >= SURVEYED_BOXES:
                    break
        if not count:
            raise InputError(f"{self.run} holds no object to learn from; label some images first")
        classes = self.run.classes() if self.diameter else sorted({*self.run.classes(), *self.truth.classes()})
        if self.diameter and set(self.truth.classes()) - set(classes):
            raise InputError("the truth has several classes, and a run of particles has one; keep one in the truth")
        return detector_facts(self.settings.method, classes, self.threshold, self.diameter, np.vstack(sides))

    def samples(self, shard: int, manifest: Manifest, facts: dict[str, Any]) -> Iterator["Sample"]:
        from wsod_ray.methods.detectors.samples import make_samples

        entries = {entry.image: entry for entry in as_entries(manifest.shard(shard))}
        for row in rows.from_table(self.run.read_shard(shard)):
            if not (marks := self.marks(row)):
                continue
            try:
                image = self.reader(entries[row.image])
                if image.pixels.shape[:2] != (row.height, row.width):
                    raise ImageError("its size has changed")
            except ImageError as error:
                raise InputError(
                    f"{row.image} was labelled, but now: {error}; if the images have moved, give --images"
                ) from error
            yield from make_samples(
                image, marks, facts, self.diameter.in_pixels(row.pixel_size_nm) if self.diameter else None
            )
