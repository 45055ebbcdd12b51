"""Turns what users give, as options or YAML, into checked settings."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from wsod_ray.errors import InputError
from wsod_ray.settings import DETECTORS, PARTICLES, PRESETS, Resources, Settings, applies, needs_paper_preset
from wsod_ray.units import AUTO, Diameter, pixel_size_nm

Group = TypeVar("Group")

# These describe one set of files, so a model does not carry them to the next.
OF_THE_FILES = ("pixel_size", "stack")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_yaml(path: str) -> dict[str, Any]:
    """A mapping of settings, with `sigma-min` and `sigma_min` as one name."""
    import yaml

    from wsod_ray.io import storage

    try:
        loaded = yaml.safe_load(storage.read_input(path)) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(loaded, dict):
        raise InputError(f"{path} must hold 'name: value' lines, such as 'diameter: 80nm'")
    return {str(name).lower().lstrip("-").replace("-", "_"): value for name, value in loaded.items()}


def with_config(config: Any, **arguments: Any) -> dict[str, Any]:
    """The arguments that were given, on top of those in the YAML file `config`."""
    given = {name: value for name, value in arguments.items() if value is not None}
    stored = read_yaml(str(config)) if config else {}
    return {name: value for name, value in stored.items() if value is not None} | given


def required(given: dict[str, Any], name: str, shown_as: str | None = None) -> Any:
    """Take an argument out of `given`."""
    if name not in given:
        raise InputError(f"{shown_as or flag(name)} is missing; give it as an argument or in --config")
    return given.pop(name)


def checked(group: type[Group], values: Mapping[str, Any]) -> Group:
    # A bare number in YAML should get the message about units, not one about types.
    lengths = {name: str(values[name]) for name in ("diameter", "pixel_size") if values.get(name) is not None}
    try:
        return TypeAdapter(group).validate_python({**values, **lengths})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{flag(str(first['loc'][0]))} {first['input']}: {first['msg'].lower()}") from error


def split(given: Mapping[str, Any]) -> tuple[dict[str, Any], Resources]:
    """Check each given setting on its own. Returns those of `Settings`, and the resources."""
    names = {group: [each.name for each in fields(group)] for group in (Settings, Resources)}
    known = [name for group in names.values() for name in group]
    for name in given.keys() - set(known):
        close = difflib.get_close_matches(name, known, 1)
        raise InputError(f"'{name}' is no setting; " + (f"did you mean '{close[0]}'?" if close else "see --help"))
    settings = checked(Settings, {name: given[name] for name in names[Settings] if name in given})
    pixel_size_nm(settings.pixel_size)
    if settings.diameter and settings.diameter != AUTO:
        Diameter.parse(settings.diameter)
    resources = checked(Resources, {name: given[name] for name in names[Resources] if name in given})
    return {name: getattr(settings, name) for name in names[Settings] if name in given}, resources


def for_fit(method: str, given: Mapping[str, Any]) -> Settings:
    if method in DETECTORS:
        raise InputError(f"{method} learns from boxes; fit it with wsod train, and give the result as --model")
    preset = given.get("preset", "default")
    if (method, preset) not in PRESETS:
        raise InputError(f"{method} has no preset '{preset}'; leave --preset out")
    settings = _resolved({**PRESETS[method, preset], "method": method}, given)
    if method in PARTICLES and not settings.diameter:
        raise InputError("presence labels need the particle's size; add --diameter, such as 80nm or 64px")
    return settings


def for_detector(detector: str, given: Mapping[str, Any]) -> Settings:
    for name in given.keys() & {"method", "preset"}:
        raise InputError(f"{flag(name)} is no setting of wsod train; choose with --detector")
    return _resolved({**PRESETS[detector, "default"], "method": detector}, given)


def for_model(fitted: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    for each in fields(Settings):
        if (
            each.metadata["fit"]
            and each.name in fitted
            and given.get(each.name, fitted[each.name]) != fitted[each.name]
        ):
            raise InputError(
                f"the model was fitted with {flag(each.name)} {fitted[each.name]}; leave that option out, or fit anew"
            )
    return _resolved({name: value for name, value in fitted.items() if name not in OF_THE_FILES}, given)


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    return _resolved(settings.as_dict(), changes)


def as_preset(settings: Settings) -> Settings:
    """With the preset's own values for all that tunes a fitted model, and the rest as it is."""
    preset = checked(Settings, {**PRESETS[settings.method, settings.preset], "method": settings.method})
    kept = ("diameter", "name", "sam", "masks", "precision", *OF_THE_FILES)
    names = (each.name for each in fields(Settings) if not each.metadata["fit"] and each.name not in kept)
    return replace(settings, **{name: getattr(preset, name) for name in names})


def _resolved(base: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    settings = checked(Settings, {**base, **given})
    for each in fields(Settings):
        if each.name in given and not applies(each, settings.method):
            raise InputError(f"{flag(each.name)} is no setting of the method {settings.method}; leave it out")
        if each.name in given and needs_paper_preset(each, settings) and getattr(settings, each.name) != each.default:
            raise InputError(f"{flag(each.name)} is a setting of --preset paper; add that, or leave it out")
    if settings.sam_checkpoint:
        from wsod_ray.io import storage

        if storage.redact(settings.sam) != settings.sam:
            raise InputError(
                "--sam is stored with the run, so its URL may hold no credentials; download the file first"
            )
        settings = replace(settings, sam=storage.locate(settings.sam))
    if settings.sigma_min > settings.sigma_max:
        raise InputError(f"--sigma-min {settings.sigma_min} is above --sigma-max {settings.sigma_max}; lower it")
    return settings
