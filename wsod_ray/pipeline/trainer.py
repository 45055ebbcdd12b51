"""The training loop as it runs on a Ray Train worker."""

import time

import torch

from wsod_ray.methods.device import describe
from wsod_ray.methods.training import Trainer
from wsod_ray.pipeline.fitting import POLL_SECONDS, Worker
from wsod_ray.records import Model


class WorkerTrainer(Trainer):
    def __init__(self, worker: Worker) -> None:
        super().__init__(torch.device(worker.device), worker.settings.precision)
        self.worker = worker
        self.posted = 0.0
        torch.set_num_threads(worker.threads)
        torch.manual_seed(worker.settings.seed)

    def advanced(self, stage: str, done: int, total: int, unit: str = "steps") -> None:
        if time.monotonic() - self.posted > POLL_SECONDS:
            self.posted = time.monotonic()
            note = {
                "stage": stage,
                "done": done,
                "total": total,
                "unit": unit,
                "device": describe(self.device, self.precision),
            }
            self.worker.board.post.remote("progress", note)

    def save(self, model: Model) -> None:
        self.worker.fence.check()
        self.worker.fence.run.save_model(model)
