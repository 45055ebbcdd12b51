"""Search spaces, as Optuna distributions."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from wsod_ray import config
from wsod_ray.errors import InputError
from wsod_ray.settings import PARTICLES, Settings, applies

Space = dict[str, BaseDistribution]

_THRESHOLDS = {"min_distance": {"low": 0.3, "high": 1.2}, "min_score": {"low": 0.01, "high": 0.3, "log": True}}
_GAUSSIAN = {
    "sigma_min": {"low": 0.15, "high": 0.7},
    "sigma_max": {"low": 0.7, "high": 2.0},
    "iterations": {"low": 0, "high": 12},
    "step_size": {"low": 0.0005, "high": 0.02, "log": True},
}
_CAPSID_PAPER = {
    "sigma_min": {"low": 0.2, "high": 1.0},
    "iterations": {"low": 10, "high": 200, "log": True},
    "step_size": {"low": 0.0005, "high": 0.005, "log": True},
    "stop_threshold": {"low": 0.005, "high": 0.5, "log": True},
}
_CAM_SAM = {
    "cam_threshold": {"low": 0.35, "high": 0.8},
    "max_overlap": {"low": 0.3, "high": 0.8},
    "refine": ["none", "confidence", "idnr"],
    "min_score": _THRESHOLDS["min_score"],
}
_RIVALS = {
    "cam_threshold": {"low": 0.05, "high": 0.9},
    "attention_share": {"low": 0.1, "high": 0.8},
    "size_tolerance": {"low": 0.1, "high": 3.0, "log": True},
    **_THRESHOLDS,
}
FIXED = ("method", "preset", "score_threshold", "name", "pixel_size", "stack", "workers", "rounds")


def default_space(settings: Settings) -> dict[str, Any]:
    paper = settings.preset == "paper"
    if settings.method == "gaussian":
        return {**(_CAPSID_PAPER if paper else _GAUSSIAN), **_THRESHOLDS}
    if settings.method == "cam-sam":
        return {**_CAM_SAM, **({} if paper else {"max_prompts": {"low": 2, "high": 16}})}
    if settings.method in PARTICLES:
        return {name: values for name, values in _RIVALS.items() if name in settings.as_dict()}
    return {**_THRESHOLDS} if settings.diameter else {"min_score": _THRESHOLDS["min_score"]}


def parse_space(written: Mapping[str, Any], settings: Settings) -> Space:
    """Each setting has a list of choices, or `low`, `high` and perhaps `log`."""
    options = {each.name: each for each in fields(Settings) if applies(each, settings.method)}
    if not written:
        raise InputError("the search space is empty; add a line such as 'sigma_min: {low: 0.2, high: 0.7}'")
    space: Space = {}
    for name, values in written.items():
        if name == "score_threshold":
            raise InputError("score_threshold is chosen on F1 in every trial; take it out of the search space")
        if name not in options or name in FIXED:
            raise InputError(
                f"'{name}' is no setting that a sweep of {settings.method} can change; see wsod label --help"
            )
        is_range = isinstance(values, dict) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}
        if not is_range and not (isinstance(values, list) and values):
            raise InputError(f"'{name}' needs a list of choices, or a range such as {{low: 1, high: 2}}")
        ends = [
            config.split({name: value})[0][name] for value in ([values["low"], values["high"]] if is_range else values)
        ]
        try:
            kind = IntDistribution if isinstance(ends[0], int) else FloatDistribution
            space[name] = kind(*ends, log=bool(values.get("log"))) if is_range else CategoricalDistribution(ends)  # type: ignore[misc]
        except (ValueError, TypeError) as error:
            raise InputError(f"the range of '{name}' is not valid: {error}") from error
    return space


def nearest_point(space: Space, settings: Settings) -> dict[str, Any]:
    """The point of the space that is closest to `settings`."""

    def nearest(distribution: Any, value: Any) -> Any:
        if isinstance(distribution, CategoricalDistribution):
            return value if value in distribution.choices else distribution.choices[0]
        return distribution.low if value is None else min(distribution.high, max(distribution.low, value))

    return {name: nearest(distribution, getattr(settings, name)) for name, distribution in space.items()}


def needs_fit(space: Mapping[str, Any]) -> bool:
    return any(each.metadata["fit"] for each in fields(Settings) if each.name in space)
