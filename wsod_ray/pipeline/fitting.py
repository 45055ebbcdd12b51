"""Running a fit with Ray Train, so on a worker, while the driver shows its progress."""

import contextlib
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ray
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from wsod_ray.errors import InputError
from wsod_ray.io.labelled import LabelledImages
from wsod_ray.pipeline.board import Board
from wsod_ray.pipeline.cluster import environment
from wsod_ray.pipeline.job import Job
from wsod_ray.pipeline.placement import on_node
from wsod_ray.pipeline.posting import Posting
from wsod_ray.records import Image
from wsod_ray.settings import Settings

MAX_WORKER_FAILURES = 3
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Worker:
    """What a training function gets from its job."""

    posting: Posting
    board: Any
    settings: Settings


def run_on_workers(
    job: Job, settings: Settings, work: Callable[[Worker], None], count: int = 1, **trainer_options: Any
) -> None:
    """Run `work` on `count` Ray Train workers, and again if one of them dies."""
    board: Any = ray.remote(Board).options(num_cpus=0, scheduling_strategy=on_node()).remote()
    resources = job.placement.worker(count)
    job.placement.check_fits(count)
    worker = Worker(job.posting(resources["CPU"]), board, settings)
    if "datasets" in trainer_options:  # Ray Data's tasks need a share of the cores, or nothing moves
        resources["CPU"] /= 2

    def train() -> None:
        worker.posting.take_up("timm", "tensorboardX")
        try:
            work(worker)
        except InputError as error:  # another try would meet the same input
            ray.get(worker.board.post.remote("refusal", str(error)))

    kind: Any = DataParallelTrainer
    if count > 1:  # importing it costs the driver seconds, and one worker needs no process group
        from ray.train.torch import TorchTrainer

        kind = TorchTrainer
    job.progress.show("starting a training worker")
    # Checkpoints go to the run folder as safetensors, so Ray Train's own folder need not be shared or kept.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        environment(
            {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": str(POLL_SECONDS)}
        ),  # it is how Ray learns that a fit is over
        _showing(board, job),
    ):
        kind(
            train,
            scaling_config=ray.train.ScalingConfig(
                num_workers=count, use_gpu="GPU" in resources, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(
                name=f"wsod-{uuid.uuid4().hex}",
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(max_failures=MAX_WORKER_FAILURES),
            ),
            **trainer_options,
        ).fit()
    if refusal := _notes(board).get("refusal"):
        raise InputError(refusal)


def _notes(board: Any) -> Any:
    return ray.get(board.read.remote())


@contextlib.contextmanager
def _showing(board: Any, job: Job) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        while not ended.wait(POLL_SECONDS):
            if note := _notes(board).get("progress"):
                job.progress.show(**note)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def fit_labeller(job: Job, examples: LabelledImages) -> None:
    """Fit the labeller that the examples' settings name, and store it in the run."""
    stored = ray.put(examples)

    def work(worker: Worker) -> None:
        from wsod_ray.methods.labeller import labeller_class
        from wsod_ray.pipeline.trainer import WorkerTrainer

        trainer, own = WorkerTrainer(worker), ray.get(stored)

        def counted() -> Iterator[Image]:
            for done, image in enumerate(own(), 1):
                trainer.post("reading the labelled images", done, len(own.entries), "files")
                yield image

        model = labeller_class(worker.settings).fit(counted, worker.settings, trainer)
        trainer.save(replace(model, facts=model.facts | {"labels_digest": own.labels.digest()}))

    run_on_workers(job, examples.reader.settings, work)
