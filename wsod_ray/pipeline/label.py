"""`wsod label`: check the input, plan the shards, fit if there is no model yet, and label what is missing."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from wsod_ray import config as configuration
from wsod_ray.errors import InputError
from wsod_ray.io import storage, tables, tags
from wsod_ray.io.images import Reader
from wsod_ray.io.labelled import LabelledImages, LabelSource, entries_named, store_labels
from wsod_ray.io.listing import Paths
from wsod_ray.io.manifest import Manifest, as_entries, list_images, with_tags
from wsod_ray.io.run import REPORT, Run
from wsod_ray.io.status import Status, current_states, status
from wsod_ray.io.walking import stat
from wsod_ray.pipeline.job import (
    TRIED_BEFORE_START,
    PathLike,
    check_same,
    check_some_images,
    held,
    identity_of,
    on_ray,
    output_run,
    with_defaults_of,
)
from wsod_ray.reporting.report import write_report
from wsod_ray.settings import PHOTOS, Resources, Settings
from wsod_ray.units import AUTO, Diameter, diameter_for

MAX_SHARD_IMAGES = 512
MAX_SLOW_SHARD_IMAGES = 16  # a kill loses a shard's work, so slow labellers get small ones


@dataclass(frozen=True)
class Plan:
    """A label job's checked input. source: the run whose model is applied, or None to fit one."""

    reader: Reader
    entries: pa.Table
    labels: tables.Labels
    source: Run | None
    identity: dict[str, Any]


def label(
    images: Paths | None = None,
    *,
    labels: PathLike | None = None,
    model: PathLike | None = None,
    out: PathLike | None = None,
    limit: int | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Status:
    """Fit a labeller to `labels`, or take that of the run `model`, and label `images` into the run folder `out`.

    `settings` are those of `wsod label --help`, with underscores. The same call again resumes.
    Raises InputError for bad input. An image that fails raises nothing: see `Status.failed`.
    """
    given = configuration.with_config(
        config, images=images, labels=labels, model=model, out=out, limit=limit, **settings
    )
    images, out = configuration.required(given, "images", "IMAGES"), configuration.required(given, "out")
    labels, model, limit = (given.pop(name, None) for name in ("labels", "model", "limit"))
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise InputError(f"--limit {limit} must be a whole number, 0 or more")
    if labels is None and model is None:
        raise InputError("there is nothing to label with; give --labels to fit a model, or --model to apply one")
    chosen, resources = configuration.split(given)
    run = output_run(out)
    _execute(run, make_plan(run, images, labels, model, chosen), resources, limit)
    return status(run.url)


def make_plan(run: Run, images: Paths, labels: PathLike | None, model: PathLike | None, chosen: dict[str, Any]) -> Plan:
    given = None if labels is None else LabelSource.open(labels)
    implied = "gaussian" if given and given.is_presence else "cam-sam"
    source = None if model is None else Run.existing(model)
    card = source.finished_card() if source else None
    if source:
        settings = configuration.for_model(source.model_settings(), chosen)
    else:
        settings = with_defaults_of(run, configuration.for_fit(chosen.get("method", implied), chosen), chosen)
        if (settings.method in PHOTOS) != (implied in PHOTOS):
            needed = "tags, in a 'labels' column" if settings.method in PHOTOS else "a 'present' column"
            raise InputError(
                f"--method {settings.method} learns from {needed}; give such a table, or leave --method out"
            )
    reader, entries = list_images(images, settings, run.record_with_results().get("images"), run.manifest().table)
    cheap = given.labels(entries, reader.root.public) if given else tables.Labels()
    if card:
        cheap = tags.spelt_as(cheap, source.classes()) if source and cheap.tags else cheap
    else:
        (tags.check_enough if settings.method in PHOTOS else tables.check_both_answers)(cheap)
    inputs = {"model": card["digest"]} if card else {"labels": cheap.digest()}
    if source and source.url == run.url:  # a run that applies its own model goes on as itself
        inputs = run.record()["inputs"]
    if settings.sam_checkpoint:
        inputs = inputs | {"sam": _checkpoint_version(settings.sam)}
    identity = identity_of(reader, chosen, inputs)
    check_same(run, identity)
    if not run.record_with_results():
        some = as_entries(entries[:TRIED_BEFORE_START]) if card else entries_named(entries, cheap.images, settings.seed)
        check_some_images(reader, some, _known_diameter(settings, card), must_read=not card)
    return Plan(reader, with_tags(entries, cheap.tags) if cheap.tags else entries, cheap, source, identity)


def _checkpoint_version(url: str) -> str:
    size, version = stat(url)
    if size < 0:
        raise InputError(f"--sam {url} does not exist; check the path")
    return version


def _known_diameter(settings: Settings, card: dict[str, Any] | None) -> Diameter | None:
    if card and "diameter" in card["facts"]:
        return diameter_for(card["facts"], card["settings"], settings.diameter)
    return Diameter.parse(settings.diameter) if settings.diameter and settings.diameter != AUTO else None


def _execute(run: Run, plan: Plan, resources: Resources, limit: int | None) -> None:
    settings = plan.reader.settings
    with held(run, plan.identity) as lease:
        manifest, shards = unfinished_shards(run, plan, limit)
        lease.fence.check()
        run.save_manifest(manifest)
        if plan.source and not run.model_card():
            run.copy_model_from(plan.source)
        must_fit = not run.model_card()
        if not must_fit:
            run.fix_threshold(settings.score_threshold)
        if not must_fit and not shards:
            # The last job may have been killed between its last shard and its report.
            if run.committed_shards() and not storage.exists(run.path(REPORT)):
                write_report(run, plan.reader.root)
            return
        storage.remove(run.path(REPORT))  # it is about to be out of date
        paths = {"IMAGES": plan.reader.root.url_of(plan.entries["file"][0].as_py())}
        paths |= {"--sam": settings.sam} if settings.sam_checkpoint else {}
        with on_ray(lease, resources, paths, *["train"] * must_fit) as job:
            if must_fit:
                from wsod_ray.pipeline.fitting import fit_labeller

                store_labels(run, plan.labels)
                fit_labeller(job, LabelledImages.among(plan.entries, plan.reader, plan.labels))
                run.fix_threshold(settings.score_threshold)
            if shards:
                from wsod_ray.pipeline.labelling import label_shards, report_on_a_worker

                label_shards(job, plan.reader, manifest, shards, plan.labels.tags)
                report_on_a_worker(job, plan.reader.root)


def unfinished_shards(run: Run, plan: Plan, limit: int | None) -> tuple[Manifest, list[int]]:
    settings = plan.reader.settings
    max_images = MAX_SHARD_IMAGES if settings.is_quick else MAX_SLOW_SHARD_IMAGES
    manifest, wanted = run.manifest().planned(plan.entries, limit, settings.seed, max_images)
    finished = {number for number, state in current_states(run, manifest).items() if not state.failed}
    return manifest, [number for number in wanted if number not in finished]
