"""`wsod tune`: check the input, sweep, and store the best settings as a model."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Any

from wsod_ray import config as configuration
from wsod_ray.errors import InputError
from wsod_ray.io import storage, tables, tags
from wsod_ray.io.images import Reader
from wsod_ray.io.labelled import LabelledImages, LabelSource, entries_named, stored_labels
from wsod_ray.io.listing import Paths, Root
from wsod_ray.io.manifest import list_images
from wsod_ray.io.names import Names
from wsod_ray.io.run import Run
from wsod_ray.io.truth import read_truth
from wsod_ray.pipeline.job import PathLike, held, on_ray, output_run
from wsod_ray.pipeline.sweep import Sweep, run_trials
from wsod_ray.pipeline.train import supervision_of
from wsod_ray.settings import DETECTORS, Settings
from wsod_ray.tuning import results
from wsod_ray.tuning.space import default_space, nearest_point, parse_space
from wsod_ray.units import diameter_for

log = logging.getLogger(__name__)

TRIALS = 30
MAX_IMAGES = 200  # every worker keeps them all, at the working scale


@dataclass(frozen=True)
class Tuned:
    """settings: the swept ones, as chosen. before: the objective with the model's own, if a trial had just those."""

    run: str
    settings: dict[str, Any]
    score_threshold: float
    objective_name: str
    objective: float
    before: float | None
    trials: int
    failed: int

    def __str__(self) -> str:
        chosen = " ".join(
            f"{configuration.flag(name)} {f'{value:.3g}' if isinstance(value, float) else value}"
            for name, value in self.settings.items()
        )
        before = "" if self.before is None else f", from {self.before:.1f}"
        return (
            f"{self.run}: {self.trials} trials, {self.failed} failed; see trials.csv, effects.png and speed.png\n"
            f"{self.objective_name}: {self.objective:.1f}{before}, "
            f"with {chosen} --score-threshold {self.score_threshold:.3g}\n"
            f"apply it with: wsod label IMAGES --model {self.run} --out RUN"
        )


def tune(
    images: Paths | None = None,
    *,
    model: PathLike | None = None,
    out: PathLike | None = None,
    truth: PathLike | None = None,
    labels: PathLike | None = None,
    space: PathLike | dict[str, Any] | None = None,
    trials: int | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Tuned:
    """Sweep the settings of the run `model` on `images`. The result, in `out`, is a `model` for `label`.

    Trials are scored against `truth`, or without boxes against `labels`. `settings` are held fixed.
    """
    given = configuration.with_config(
        config, images=images, model=model, out=out, truth=truth, labels=labels, space=space, trials=trials, **settings
    )
    images, source = (
        configuration.required(given, "images", "IMAGES"),
        Run.existing(configuration.required(given, "model")),
    )
    run, wanted = output_run(configuration.required(given, "out")), given.pop("trials", TRIALS)
    truth, labels, space = (given.pop(name, None) for name in ("truth", "labels", "space"))
    if (truth is None) == (labels is None):
        raise InputError("a sweep needs one thing to score against; give --truth, or --labels if there are no boxes")
    if not isinstance(wanted, int) or wanted < 1:
        raise InputError(f"--trials {wanted} must be a whole number, 1 or more")
    chosen, resources = configuration.split(given)
    sweep = _plan(run, source, images, truth, labels, space, chosen)
    scored_by = {"truth": sweep.truth.digest()} if sweep.truth else {"labels": sweep.labels.digest()}
    inputs = {"model": source.finished_card()["digest"], "space": repr(sorted(sweep.space.items())), **scored_by}
    fixed = {name: value for name, value in sweep.reader.settings.as_dict().items() if name not in sweep.space}
    with held(run, {"images": sweep.reader.root.public, "settings": fixed, "inputs": inputs}) as lease:
        if len(results.load_trials(run)) < wanted:
            with on_ray(lease, resources, {"IMAGES": sweep.reader.root.url, "--model": source.url}, "tune") as job:
                run_trials(job, sweep, wanted)
        lease.fence.check()
        return _conclude(run, sweep)


def _plan(run: Run, source: Run, images: Paths, truth: Any, labels: Any, written: Any, chosen: dict[str, Any]) -> Sweep:
    card = source.finished_card()
    settings = configuration.for_model(source.model_settings() | {"score_threshold": None}, chosen)
    if written is None:
        written = {name: values for name, values in default_space(settings).items() if name not in chosen}
    space = parse_space(written if isinstance(written, dict) else configuration.read_yaml(os.fspath(written)), settings)
    reader, entries = list_images(images, settings, run.record_with_results().get("images"))
    classes = [settings.name] if "diameter" in card["facts"] else source.classes()
    known, cheap = None, tables.Labels()
    if truth:
        known = read_truth(os.fspath(truth), Names(entries["image"].to_pylist())).named_like(classes)
    else:
        cheap = _unseen_labels(LabelSource.open(labels).labels(entries, reader.root.public), source, reader)
    scored = entries_named(entries, list(known.images) if known else cheap.images, settings.seed)
    if len(scored) > MAX_IMAGES:
        log.warning("trials are scored on a seeded sample of %d of the %d images", MAX_IMAGES, len(scored))
    sweep = Sweep(
        source,
        reader,
        scored[:MAX_IMAGES],
        known,
        cheap,
        classes,
        space,
        configuration.as_preset(settings),
    )
    return _with_training_data(sweep) if sweep.refits else sweep


def _unseen_labels(cheap: tables.Labels, source: Run, reader: Reader) -> tables.Labels:
    root, settings = reader.root, reader.settings
    if bool(cheap.answers) != bool(settings.diameter):
        raise InputError(
            f"this model is scored by {'presence labels' if settings.diameter else 'tags'}; give those as --labels"
        )
    if cheap.answers:
        tables.check_both_answers(cheap)
    seen = stored_labels(source) if source.record()["images"] == root.public else None
    if source.finished_card()["facts"].get("labels_digest") == cheap.digest() or (
        seen and set(seen.images) & set(cheap.images)
    ):
        log.warning(
            "the model was fitted on these labels, so it agrees with them whatever the settings; "
            "labels of other images tune better"
        )
    return cheap if cheap.answers else tags.spelt_as(cheap, source.classes())


def _with_training_data(sweep: Sweep) -> Sweep:
    source, record, settings = sweep.source, sweep.source.record(), sweep.reader.settings
    if settings.method in DETECTORS and (origin := record.get("source")):
        supervision = supervision_of(
            Run.existing(origin["run"]), settings.method, {}, origin["truth"], record["images"]
        )
        return replace(sweep, supervision=supervision)
    if labels := stored_labels(source):
        reader = Reader(Root(record["images"]), configuration.checked(Settings, record["settings"]))
        return replace(sweep, examples=LabelledImages.among(source.manifest().table, reader, labels))
    raise InputError(
        f"the search space has settings of the fit, but {source} only holds a copy of a model; "
        "give the run that fitted it"
    )


def _conclude(run: Run, sweep: Sweep) -> Tuned:
    trials, settings = results.load_trials(run), sweep.reader.settings
    results.write_table(run, trials)
    best = results.best_of(trials, nearest_point(sweep.space, sweep.own_settings))
    if best is None or best.objective is None or best.score_threshold is None:
        storage.remove(run.path("trials"))  # so that the same command tries again
        raise InputError(f"no trial finished; the first ended with: {trials[0].error}")
    name = "AP" if sweep.truth else "agreement x steadiness"
    results.write_plots(
        run, trials, best, name, {key for key, each in sweep.space.items() if getattr(each, "log", False)}
    )
    model = (Run(run.path(best.model)) if best.model else sweep.source).load_model()
    tuned = configuration.with_changes(settings, best.settings)
    facts = model.facts | (
        {"diameter": vars(diameter_for(model.facts, model.settings, tuned.diameter))} if tuned.diameter else {}
    )
    run.save_model(replace(model, settings=tuned.as_dict(), score_threshold=best.score_threshold, facts=facts))
    run.update_record(score_threshold=best.score_threshold, settings=tuned.as_dict())
    current = {key: getattr(settings, key) for key in sweep.space}
    before = next(
        (trial.objective for trial in trials if trial.state == "finished" and trial.settings == current), None
    )
    failed = sum(trial.state == "failed" for trial in trials)
    return Tuned(str(run), best.settings, best.score_threshold, name, best.objective, before, len(trials), failed)
