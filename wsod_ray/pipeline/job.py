"""What every job does around its work: hold the run, refuse to mix settings, start Ray, and show progress."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from wsod_ray.config import flag
from wsod_ray.errors import ImageError, InputError
from wsod_ray.io import storage
from wsod_ray.io.images import Entry, Reader
from wsod_ray.io.lease import Fence, Lease
from wsod_ray.io.run import Run
from wsod_ray.pipeline.cluster import Access, cluster, ray_log
from wsod_ray.pipeline.posting import Posting
from wsod_ray.pipeline.progress import Progress
from wsod_ray.settings import Resources, Settings
from wsod_ray.units import Diameter

if TYPE_CHECKING:
    from wsod_ray.pipeline.placement import Placement

TRIED_BEFORE_START = 8  # images
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Job:
    run: Run
    fence: Fence
    progress: Progress
    placement: "Placement"
    access: Access

    def posting(self, cores: float) -> Posting:
        """For a worker that has so many."""
        return Posting(self.run, self.fence, self.access, self.placement.device, max(1, int(cores)))


def output_run(out: Any) -> Run:
    run = Run(out)
    if storage.is_local(run.url) and "/runtime_resources/working_dir_files/" in run.url:
        raise InputError(
            f"--out {out} lies in the job's uploaded folder, which Ray deletes; give an absolute path or a URL"
        )
    with storage.as_input(run.url):
        run.check_is_ours()
    return run


def check_some_images(reader: Reader, entries: list[Entry], diameter: Diameter | None, must_read: bool) -> None:
    """Refuse, before Ray starts, what is wrong with the arguments and not with one file: no pixel size, or stacks."""
    refusals = []
    for entry in entries[:TRIED_BEFORE_START]:
        try:
            # Decoding could be what kills a process, and that must not be the driver. So only headers are read.
            pixel_size = reader.check_header(entry)
            if diameter:
                diameter.in_pixels(pixel_size)
            return
        except ImageError as error:
            refusals.append(f"{entry.image}: {error}")
    naming_an_option = [refusal for refusal in refusals if " --" in refusal]
    if naming_an_option or must_read:
        raise InputError((naming_an_option or refusals)[0])


def identity_of(reader: Reader, chosen: Mapping[str, Any], inputs: Mapping[str, str]) -> dict[str, Any]:
    """All that decides a run's results. `chosen`: the settings that were given. `inputs`: digests, by argument."""
    settings = reader.settings.as_dict()
    return {"images": reader.root.public, "settings": settings, "given": sorted(chosen), "inputs": inputs}


def with_defaults_of(run: Run, settings: Settings, chosen: Mapping[str, Any]) -> Settings:
    """A run keeps the defaults that it began with, so the same command resumes it after an upgrade has changed one."""
    record = run.record_with_results()
    stored = record.get("settings", {})
    if (stored.get("method"), stored.get("preset")) != (settings.method, settings.preset):
        return settings
    return replace(settings, **{name: stored[name] for name in stored.keys() - {*chosen, *record.get("given", ())}})


def check_same(run: Run, identity: Mapping[str, Any]) -> None:
    if not (record := run.record_with_results()):
        return
    for name, value in identity["settings"].items():
        if (before := record["settings"].get(name, value)) != value:
            raise InputError(f"{run} was made with {flag(name)} {before}, not {value}; give another --out")
    for name in sorted(identity["inputs"].keys() | record["inputs"].keys()):
        if identity["inputs"].get(name) != record["inputs"].get(name):
            raise InputError(f"{run} was made from another {flag(name)}; give another --out")


def pin_input(run: Run, name: str, digest: str, argument: str) -> None:
    """For an input that a run may not have recorded so far: from now on it must stay the same."""
    if run.record_with_results().get(name, digest) != digest:
        raise InputError(f"{run} was made from another {argument}; give another --out")
    run.update_record(**{name: digest})


@contextmanager
def held(run: Run, identity: Mapping[str, Any]) -> Iterator[Lease]:
    """Hold the run for this identity."""
    check_same(run, identity)
    with Lease(run) as lease:
        check_same(run, identity)  # another job may have begun and ended meanwhile
        if not run.record_with_results():
            run.update_record(**identity)
            storage.remove(run.path("manifest.parquet"))
        yield lease


@contextmanager
def on_ray(lease: Lease, resources: Resources, paths: dict[str, str], *libraries: str) -> Iterator[Job]:
    """`paths`: what workers will read, by argument. `libraries`: those of Ray that the job uses, beside Data."""
    run = lease.run
    log_url = run.path(f"logs/ray-{time.strftime('%Y%m%d-%H%M%S')}.log")
    with ray_log(log_url, *libraries), Progress(lease) as progress, cluster():
        from wsod_ray.pipeline.placement import Placement

        placement = Placement.survey(resources)
        placement.check_shared(paths | {"--out": run.path(f"lock/{lease.fence.number:06}.json")})
        yield Job(run, lease.fence, progress, placement, Access.of_driver())
