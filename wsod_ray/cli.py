"""The `wsod` command. Each verb parses its arguments, calls the function of the same name, and prints the result."""

import inspect
import io
import json
import logging
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Annotated, Any, TypeVar

import typer

import wsod_ray
from wsod_ray.errors import InputError
from wsod_ray.settings import (
    COMPARED,
    DETECTORS,
    PARTICLES,
    PRESETS,
    AnnotationMode,
    ExportFormat,
    Resources,
    Settings,
    applies,
)

Command = TypeVar("Command", bound=Callable[..., None])

BAD_INPUT, SOME_FAILED = 2, 3
NOT_FOR_TRAINING = ("method", "preset", "diameter", "name", "pixel_size", "stack")  # the run has fixed these
NOT_FOR_BENCHMARKS = ("method", "preset", "seed", "masks", "score_threshold", "batch_size")

app = typer.Typer(
    help="Boxes and masks from cheap labels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def option(about: str, metavar: str | None = None) -> Any:
    return typer.Option(help=about, metavar=metavar, show_default=False)


def argument(about: str) -> Any:
    return typer.Argument(help=about, show_default=False)


Images = Annotated[list[str] | None, argument("A folder, glob, tar, files or URLs, or a .txt that lists them.")]
RunFolder = Annotated[str, argument("A run folder.")]
Out = Annotated[str | None, option("The run folder to write. The same command again resumes it.", "RUN")]
Config = Annotated[str | None, option("A YAML file with any of these arguments.", "FILE")]
Threshold = Annotated[float | None, option("The score from which objects count; by default the run's.")]
Moved = Annotated[str | None, option("Where the run's images are, if they have moved.", "DIR")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def applies_to_particles(each: Any) -> bool:
    return any(applies(each, method) for method in PARTICLES)


def panel_of(metadata: Mapping[str, Any]) -> str:
    methods = metadata["methods"]
    if set(PARTICLES) <= set(methods):
        return "Settings for particles"
    names = (f"{name} --preset paper" if metadata["paper"] and (name, "paper") in PRESETS else name for name in methods)
    return f"Settings of {', '.join(names)}" if methods else "Settings"


def with_settings(*groups: type, only: Callable[[Any], bool] = lambda each: True) -> Callable[[Command], Command]:
    """Give a command that takes `**settings` one option for each field of these dataclasses."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        for group in groups:
            for each in filter(only, fields(group)):
                about = each.metadata["about"] + ("" if each.default is None else f" Default: {each.default}.")
                info = typer.Option(help=about, show_default=False, rich_help_panel=panel_of(each.metadata))
                kind = Annotated[each.type | None, info]  # type: ignore[name-defined]
                own.append(inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
        command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in own}
        return command

    return decorate


def call(verb: str, arguments: dict[str, Any]) -> Any:
    """The Python function of this name, with a command's arguments. A mistyped setting does not wait for imports."""
    from wsod_ray import config

    settings = {name: value for name, value in arguments["settings"].items() if value is not None}
    config.split(settings)
    own = {name: value for name, value in arguments.items() if name != "settings" and value != []}
    return getattr(wsod_ray, verb)(**own, **settings)


def finish(result: Any) -> None:
    print(result)
    if result.failed:
        raise typer.Exit(SOME_FAILED)


def show(result: Any, as_json: bool) -> None:
    print(json.dumps(asdict(result), ensure_ascii=False) if as_json else result)


@app.command()
def demo(out: Annotated[str, option("The folder to write. Default: demo.", "DIR")] = "demo") -> None:
    """Simulate micrographs, label them from presence alone, and score the result."""
    print(wsod_ray.demo(out=out))


@app.command()
@with_settings(Settings, Resources, only=lambda each: each.metadata["methods"] != DETECTORS)
def label(
    images: Images = None,
    labels: Annotated[str | None, option("A presence or tag table to fit to.", "FILE")] = None,
    model: Annotated[str | None, option("A run whose model to apply, instead of fitting.", "RUN")] = None,
    out: Out = None,
    limit: Annotated[int | None, option("Label only a seeded sample of this many images; 0 only fits.")] = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Fit a labeller to cheap labels, or apply a fitted one, and write every object's box."""
    if all(value is None for value in (images or None, labels, model, out, limit, config, *settings.values())):
        print("No arguments, so this labels simulated demo data. For your own, see wsod label --help.", file=sys.stderr)
        return demo()
    finish(call("label", locals()))


@app.command()
@with_settings(
    Settings, Resources, only=lambda each: applies(each, "faster-rcnn") and each.name not in NOT_FOR_TRAINING
)
def train(
    run: Annotated[str | None, argument("The run whose labels to learn from.")] = None,
    detector: Annotated[str | None, option(f"One of {', '.join(DETECTORS)}. Default: faster-rcnn.")] = None,
    out: Out = None,
    truth: Annotated[
        str | None, option("True boxes or points, used instead where they cover an image.", "FILE")
    ] = None,
    images: Moved = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Fit a detector to a run's labels. The result is a --model for label."""
    print(call("train", locals()))


@app.command()
@with_settings(Settings, Resources, only=lambda each: not each.metadata["fit"] and each.name != "score_threshold")
def tune(
    images: Images = None,
    model: Annotated[str | None, option("The run whose settings to sweep.", "RUN")] = None,
    truth: Annotated[str | None, option("True boxes or points of IMAGES.", "FILE")] = None,
    labels: Annotated[str | None, option("Instead: presence labels or tags that the fit has not seen.", "FILE")] = None,
    out: Out = None,
    space: Annotated[str | None, option("A YAML search space, instead of the method's own.", "FILE")] = None,
    trials: Annotated[int | None, option("How many settings to try. Default: 30.")] = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Search for the best settings. The result is a --model for label."""
    print(call("tune", locals()))


@app.command()
@with_settings(
    Settings, Resources, only=lambda each: applies_to_particles(each) and each.name not in NOT_FOR_BENCHMARKS
)
def benchmark(
    images: Images = None,
    labels: Annotated[str | None, option("The presence table of IMAGES.", "FILE")] = None,
    test: Annotated[str | None, option("Other images, on which to score.", "IMAGES")] = None,
    truth: Annotated[str | None, option("True boxes or points of --test.", "FILE")] = None,
    out: Out = None,
    studies: Annotated[str | None, option("Of methods, ablations, sizes, annotation. Default: methods.", "A,B")] = None,
    methods: Annotated[str | None, option(f"Of {', '.join(COMPARED)}. Default: all.", "A,B")] = None,
    seeds: Annotated[str | None, option("Default: 0.", "0,1")] = None,
    patches: Annotated[int | None, option("Score only this many seeded patches of 224 px, for slow methods.")] = None,
    size_errors: Annotated[str | None, option("In percent. Default: 10, 20 and 30 either way.", "-10,10")] = None,
    budgets: Annotated[str | None, option("In percent of the table's time. Default: six from 5.", "5,100")] = None,
    train_truth: Annotated[str | None, option("Truth of IMAGES, for the annotation study.", "FILE")] = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Compare particle labellers on your data: methods, ablations, wrong sizes and annotation time."""
    finish(call("benchmark", locals()))


@app.command()
@with_settings(Settings, only=lambda each: each.name in ("diameter", "pixel_size", "stack", "seed"))
def annotate(
    images: Images = None,
    out: Annotated[str | None, option("The table, or for points and boxes the COCO file, to fill.", "FILE")] = None,
    mode: Annotated[AnnotationMode | None, option("What to answer. Default: presence.")] = None,
    classes: Annotated[str | None, option("Class names for tags and boxes, separated by ';'.")] = None,
    patch: Annotated[float | None, option("A patch's side, in diameters. Default: 2.5.")] = None,
    port: Annotated[int | None, option("On 127.0.0.1. Default: any free one.")] = None,
    browser: Annotated[bool | None, option("Open the page in a browser. Default: on.")] = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Answer present or absent, or mark points, boxes or tags, in a browser."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that the refits' process is ended too
    call("annotate", locals())


@app.command()
def evaluate(
    run: RunFolder,
    truth: Annotated[str, option("The true boxes or positions.", "FILE")],
    masks: Annotated[bool, typer.Option("--masks", help="Score masks instead of boxes.")] = False,
    box_size: Annotated[str | None, option("Score centres with boxes of this size, such as 80px.")] = None,
    score_threshold: Threshold = None,
    as_json: AsJson = False,
) -> None:
    """Score a run against truth: AP, precision, recall and count error."""
    show(wsod_ray.evaluate(run, truth=truth, masks=masks, box_size=box_size, score_threshold=score_threshold), as_json)


@app.command()
def export(
    run: RunFolder,
    format: Annotated[ExportFormat, typer.Option(help="The other tool's format.", case_sensitive=False)],
    out: Annotated[str, option("A file, or a folder for the formats with one file per image.", "PATH")],
    score_threshold: Threshold = None,
    path_prefix: Annotated[str, option("Goes before each image's name, such as MotionCorr/job002/Movies.")] = "",
    flip_y: Annotated[bool, typer.Option("--flip-y", help="Count rows from the other edge.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files at --out.")] = False,
) -> None:
    """Write a run's labels for RELION, cryoSPARC, napari, a spreadsheet or a detector."""
    print(
        wsod_ray.export(
            run,
            format=format,
            out=out,
            score_threshold=score_threshold,
            path_prefix=path_prefix,
            flip_y=flip_y,
            overwrite=overwrite,
        )
    )


@app.command()
def report(
    run: RunFolder,
    out: Annotated[str | None, option("The HTML file. Default: report.html in the run.", "FILE")] = None,
    truth: Annotated[str | None, option("Adds the precision-recall curve.", "FILE")] = None,
    images: Moved = None,
) -> None:
    """Write one HTML file with the picks, counts and a threshold slider."""
    print(wsod_ray.report(run, out=out, truth=truth, images=images))


@app.command()
def status(run: RunFolder, as_json: AsJson = False) -> None:
    """Done, failed and pending images, also while the job runs."""
    show(wsod_ray.status(run), as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    # Unlike a StreamHandler, it follows sys.stderr when a job moves that.
    if warnings := logging.lastResort:
        warnings.setFormatter(logging.Formatter("warning: %(message)s"))
        logging.getLogger("wsod_ray").handlers = [warnings]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="wsod")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception:
        from wsod_ray.io.storage import redact

        sys.exit(redact(traceback.format_exc()))
