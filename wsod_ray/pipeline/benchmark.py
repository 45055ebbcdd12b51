"""`wsod benchmark`: check the input, run the entries that are missing, and write the table and plots."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from wsod_ray import config as configuration
from wsod_ray.comparison import plan as planning
from wsod_ray.comparison import results
from wsod_ray.errors import InputError
from wsod_ray.io import tables
from wsod_ray.io.labelled import LabelledImages, LabelSource, entries_named
from wsod_ray.io.listing import Paths
from wsod_ray.io.manifest import list_images
from wsod_ray.io.names import Names
from wsod_ray.io.truth import Truth, read_truth
from wsod_ray.pipeline.contest import Contest, run_entries
from wsod_ray.pipeline.job import PathLike, check_some_images, held, on_ray, output_run, pin_input
from wsod_ray.settings import Settings
from wsod_ray.units import AUTO, Diameter

log = logging.getLogger(__name__)

DECIDED_BY_ENTRIES = {"method": "--methods", "preset": "--methods", "seed": "--seeds"}


@dataclass(frozen=True)
class Benchmarked:
    """rows: those of this and of earlier commands with the same `out`."""

    run: str
    rows: list[results.Result]

    @property
    def failed(self) -> int:
        return sum(row.error is not None for row in self.rows)

    def __str__(self) -> str:
        return f"{results.as_markdown(self.rows)}\n{self.run} holds results.csv, results.md and a plot of each study"


def benchmark(
    images: Paths | None = None,
    *,
    labels: PathLike | None = None,
    test: Paths | None = None,
    truth: PathLike | None = None,
    out: PathLike | None = None,
    studies: str | Sequence[str] | None = None,
    methods: str | Sequence[str] | None = None,
    seeds: str | Sequence[int] | None = None,
    patches: int | None = None,
    size_errors: str | Sequence[int] | None = None,
    budgets: str | Sequence[int] | None = None,
    train_truth: PathLike | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Benchmarked:
    """Fit particle labellers to the presence `labels` of `images`, and score them on `test` against its `truth`.

    `settings` go to every method that reads them. The same call again resumes; another with the same `out` adds rows.
    """
    data = {"images": images, "labels": labels, "test": test, "truth": truth, "train_truth": train_truth}
    lists = {"studies": studies, "methods": methods, "seeds": seeds, "size_errors": size_errors, "budgets": budgets}
    given = configuration.with_config(config, out=out, patches=patches, **data, **lists, **settings)
    images, run = configuration.required(given, "images", "IMAGES"), output_run(configuration.required(given, "out"))
    labels, test, truth = (configuration.required(given, name) for name in ("labels", "test", "truth"))
    patches, train_truth, choices = given.pop("patches", None), given.pop("train_truth", None), _choices(given)
    if patches is not None and (not isinstance(patches, int) or patches < 1):
        raise InputError(f"--patches {patches} must be a whole number, 1 or more")
    if "annotation" in choices["studies"] and not train_truth:
        raise InputError("the annotation study takes points and boxes from the truth of IMAGES; add --train-truth")
    chosen, resources = configuration.split(given)
    for name in chosen.keys() & DECIDED_BY_ENTRIES:
        raise InputError(f"{configuration.flag(name)} is no setting of wsod benchmark; use {DECIDED_BY_ENTRIES[name]}")
    if chosen.get("diameter", AUTO) == AUTO:
        raise InputError("picks are scored as boxes of the particle's size; add --diameter, such as 80nm or 64px")
    common = configuration.for_fit("gaussian", {name: chosen[name] for name in chosen.keys() & planning.OF_THE_DATA})
    contest = _contest(common, images, labels, test, truth, train_truth)
    answers = sum(len(own.present) for own in contest.examples.labels.answers.values())
    entries = planning.Plan(**choices, patches=patches, given=chosen, answers=answers).entries()
    identity = {
        "images": contest.examples.reader.root.public,
        "settings": {name: getattr(common, name) for name in planning.OF_THE_DATA},
        "inputs": contest.digests(),
    }
    with held(run, identity) as lease:
        if contest.train_truth:  # only some commands give it
            pin_input(run, "train_truth", contest.train_truth.digest(), "--train-truth")
        results.enlist(run, entries)
        if missing := [entry for entry in entries if not results.is_measured(run, entry.key)]:
            paths = {"IMAGES": contest.examples.reader.root.url, "--test": contest.test_reader.root.url}
            with on_ray(lease, resources, paths) as job:
                run_entries(job, contest, missing)
        from wsod_ray.comparison.plots import write_plots

        rows = results.load_results(run)
        lease.fence.check()
        results.write_tables(run, rows)
        write_plots(run, rows)
    return Benchmarked(str(run), rows)


def _choices(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the lists out of `given`. Each may be one text with commas."""
    kinds: dict[str, tuple[Any, Any, str]] = {
        "studies": (["methods"], planning.STUDIES, ", ".join(planning.STUDIES)),
        "methods": (planning.METHODS, planning.METHODS, ", ".join(planning.METHODS)),
        "seeds": ([0], range(2**31), "whole numbers from 0"),
        "size_errors": (planning.SIZE_ERRORS, range(-90, 901), "whole percentages from -90"),
        "budgets": (planning.BUDGETS, range(1, 101), "whole percentages from 1 to 100"),
    }
    choices: dict[str, Any] = {}
    for name, (default, allowed, wording) in kinds.items():
        written = given.pop(name, default)
        texts = str(written).replace(",", " ").lower().split() if isinstance(written, str | int) else map(str, written)
        try:
            choices[name] = list(dict.fromkeys(int(text) if isinstance(allowed, range) else text for text in texts))
        except ValueError:
            choices[name] = []
        if not choices[name] or any(each not in allowed for each in choices[name]):
            raise InputError(f"{configuration.flag(name)} {written} is not valid; list {wording}")
    return choices


def _contest(settings: Settings, images: Paths, labels: Any, test: Paths, truth: Any, train_truth: Any) -> Contest:
    def truth_of(path: Any, entries: pa.Table) -> Truth:
        known = read_truth(os.fspath(path), Names(entries["image"].to_pylist()))
        if len(known.classes()) != 1:
            raise InputError(f"{path} has {len(known.classes())} classes; a benchmark needs the particles of one")
        return known.named_like([settings.name])

    if not (source := LabelSource.open(labels)).is_presence:
        raise InputError("wsod benchmark compares particle labellers; give a table with a 'present' column as --labels")
    (reader, entries), (test_reader, test_entries) = list_images(images, settings), list_images(test, settings)
    cheap, known = source.labels(entries, reader.root.public), truth_of(truth, test_entries)
    tables.check_both_answers(cheap)
    examples, scored = LabelledImages.among(entries, reader, cheap), entries_named(test_entries, list(known.images), 0)
    diameter = Diameter.parse(settings.diameter or "")
    check_some_images(reader, examples.entries, diameter, must_read=True)
    check_some_images(test_reader, scored, diameter, must_read=True)
    if {reader.root.url_of(each.file) for each in examples.entries} & {
        test_reader.root.url_of(each.file) for each in scored
    }:
        log.warning("some test images are also fitted on, so every figure will be too high")
    marked = truth_of(train_truth, entries) if train_truth else None
    if marked and (unmarked := sorted(set(cheap.images) - set(marked.images))):
        raise InputError(f"--train-truth does not speak of {unmarked[0]}; it must cover every image of --labels")
    return Contest(examples, marked, test_reader, scored, known, diameter)
