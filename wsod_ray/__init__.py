"""Boxes and masks from cheap labels. The verbs are those of the `wsod` command."""

import pkgutil
from typing import TYPE_CHECKING, Any

from wsod_ray.errors import InputError

if TYPE_CHECKING:
    from wsod_ray.annotation.server import annotate
    from wsod_ray.evaluation.evaluate import evaluate
    from wsod_ray.io.exports import export
    from wsod_ray.io.status import status
    from wsod_ray.pipeline.benchmark import benchmark
    from wsod_ray.pipeline.cluster import cluster
    from wsod_ray.pipeline.demo import demo
    from wsod_ray.pipeline.label import label
    from wsod_ray.pipeline.train import train
    from wsod_ray.pipeline.tune import tune
    from wsod_ray.reporting.report import report

__all__ = [
    "InputError",
    "annotate",
    "benchmark",
    "cluster",
    "demo",
    "evaluate",
    "export",
    "label",
    "report",
    "status",
    "train",
    "tune",
]

# Imported on first use: `wsod --help` and `methods` must not wait for Ray.
_MODULES = {
    "annotate": "annotation.server",
    "benchmark": "pipeline.benchmark",
    "cluster": "pipeline.cluster",
    "demo": "pipeline.demo",
    "evaluate": "evaluation.evaluate",
    "export": "io.exports",
    "report": "reporting.report",
    "label": "pipeline.label",
    "status": "io.status",
    "train": "pipeline.train",
    "tune": "pipeline.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
