"""`wsod train`: fit a detector to a run's pseudo-labels, with rounds of self-training if asked."""

import hashlib
import os
from dataclasses import dataclass, replace
from typing import Any

import pyarrow.compute as pc

from wsod_ray import config as configuration
from wsod_ray.errors import ImageError, InputError
from wsod_ray.evaluation.evaluate import truth_of_run
from wsod_ray.io import storage
from wsod_ray.io.images import Reader
from wsod_ray.io.listing import Root
from wsod_ray.io.manifest import as_entries
from wsod_ray.io.run import Run
from wsod_ray.io.truth import Truth
from wsod_ray.pipeline.job import Job, PathLike, held, identity_of, on_ray, output_run, pin_input, with_defaults_of
from wsod_ray.pipeline.supervision import Supervision
from wsod_ray.settings import DETECTORS


@dataclass(frozen=True)
class Trained:
    run: str
    detector: str
    classes: list[str]
    score_threshold: float

    def __str__(self) -> str:
        usage = f"apply it with: wsod label IMAGES --model {self.run} --out RUN"
        return f"{self.run}: {self.detector} for {', '.join(self.classes)}\n{usage}"


def train(
    run: PathLike | None = None,
    *,
    detector: str | None = None,
    out: PathLike | None = None,
    truth: PathLike | None = None,
    images: PathLike | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Trained:
    """Fit `detector` to the labels of `run`. The result, in `out`, is a `model` for `label`.

    `truth` replaces the pseudo-labels of the images that it covers. `images` is where they are, if they have moved.
    """
    given = configuration.with_config(
        config, run=run, detector=detector, out=out, truth=truth, images=images, **settings
    )
    source, target = (
        Run.existing(configuration.required(given, "run", "RUN")),
        output_run(configuration.required(given, "out")),
    )
    detector, truth, images = (given.pop(name, None) for name in ("detector", "truth", "images"))
    chosen, resources = configuration.split(given)
    supervision = supervision_of(source, detector or "faster-rcnn", chosen, truth, images)
    supervision = supervision.with_settings(with_defaults_of(target, supervision.settings, chosen))
    facts = supervision.survey()
    inputs = {"run": _digest_of_labels(source), "truth": supervision.truth.digest()}
    origin = {"run": str(source), "truth": truth and storage.redact(storage.locate(truth))}
    with held(target, identity_of(supervision.reader, chosen, inputs) | {"source": origin}) as lease:
        if truth and supervision.settings.method == "mask-rcnn":
            pin_input(target, "truth_masks", supervision.truth.digest_of_masks(), "--truth")
        if not target.model_card():
            with on_ray(lease, resources, {"--images": supervision.reader.root.url, "RUN": source.url}, "train") as job:
                _fit_in_rounds(job, supervision, facts)
        threshold = target.fix_threshold(supervision.settings.score_threshold)
    return Trained(str(target), supervision.settings.method, facts["classes"], threshold)


def supervision_of(
    source: Run, detector: str, chosen: dict[str, Any], truth: PathLike | None, images: PathLike | None
) -> Supervision:
    if detector not in DETECTORS:
        raise InputError(f"--detector {detector} is unknown; choose one of {', '.join(DETECTORS)}")
    record, diameter = source.record(), source.diameter()
    if detector == "dense" and not diameter:
        raise InputError("the dense detector is for particles of one size; for photos, use faster-rcnn")
    inherited = {name: record["settings"].get(name) for name in ("diameter", "name", *configuration.OF_THE_FILES)}
    settings = configuration.for_detector(
        detector, {name: value for name, value in inherited.items() if value} | chosen
    )
    if settings.truth_only and not truth:
        raise InputError("--truth-only needs --truth; add it, or leave the option out")
    known = truth_of_run(source, os.fspath(truth), masks=detector == "mask-rcnn") if truth else Truth({})
    reader = Reader(Root(storage.locate(images or record["images"])), settings)
    supervision = Supervision(source, reader, known, source.threshold(), diameter)
    _check_images_are_there(supervision)
    return supervision


def _check_images_are_there(supervision: Supervision) -> None:
    table = supervision.run.manifest().table
    first = next((row.image for row in supervision.run.rows() if not row.error), None)
    for entry in as_entries(table.filter(pc.field("image") == first)) if first else ():
        try:
            supervision.reader.check_header(entry)
        except ImageError as error:
            raise InputError(
                f"{first} in {supervision.reader.root.public}: {error}; if the images have moved, give --images"
            ) from error


def _digest_of_labels(source: Run) -> str:
    states = sorted((number, *vars(state).values()) for number, state in source.shard_states().items())
    return hashlib.sha256(
        repr((source.finished_card()["digest"], source.record()["settings"], states)).encode()
    ).hexdigest()


def _fit_in_rounds(job: Job, supervision: Supervision, facts: dict[str, Any]) -> None:
    """Each round but the last is a run of its own, which labels the images again for the next. So each resumes."""
    from wsod_ray.pipeline.detector import fit_on_workers
    from wsod_ray.pipeline.labelling import label_shards

    settings, manifest, previous = supervision.settings, supervision.run.manifest(), None
    for number in range(1, settings.rounds):
        own = Run(job.run.path(f"rounds/{number}"))
        own.update_record(images=supervision.reader.root.public, settings=settings.as_dict(), inputs={})
        own.save_manifest(manifest)
        if not own.model_card():
            fit_on_workers(replace(job, run=own), supervision, facts, previous)
        threshold = own.fix_threshold(None)
        if missing := sorted(set(supervision.run.committed_shards()) - set(own.committed_shards())):
            label_shards(replace(job, run=own), supervision.reader, manifest, missing, {})
        supervision, previous = replace(supervision, run=own, threshold=threshold), own
    fit_on_workers(job, supervision, facts, previous)
