"""The run folder: settings, manifest, model and labels. docs/formats.md describes it."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from wsod_ray.errors import InputError
from wsod_ray.io import rows, storage
from wsod_ray.io.images import read_ahead
from wsod_ray.io.manifest import Manifest
from wsod_ray.io.walking import REQUESTS_AT_ONCE, RUN_MARKER
from wsod_ray.records import Array, Model
from wsod_ray.units import Diameter, diameter_for

FORMAT_VERSION = 1
REPORT = "report.html"
SHOWN_IMAGES = 24  # in the report; their activation maps are kept
CHECKPOINT = "checkpoint.safetensors"
RESULTS = ("model", "labels", "trials", "rounds", "fits", CHECKPOINT)
OWN_BEFORE_RECORD = ("lock", "logs")  # a job killed at its start leaves only these


@dataclass(frozen=True)
class ShardState:
    """From a shard's Parquet footer."""

    fingerprint: str
    images: int
    failed: int
    objects: int  # at the run's threshold


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.url = storage.locate(path)

    def __repr__(self) -> str:
        return storage.redact(self.url)

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        run = cls(path)
        with storage.as_input(run.url):
            record = run.record_if_there()
        if record is None:
            raise InputError(f"{run} is no run, since it has no {RUN_MARKER}; give the --out folder of a run")
        return run

    def path(self, name: str) -> str:
        return storage.join(self.url, name)

    def read_json(self, name: str) -> Any:
        data = storage.read_if_there(self.path(name))
        try:
            return None if data is None else json.loads(data)
        except ValueError as error:
            raise InputError(f"{self}/{name} is not valid JSON ({error}); restore it, or use another folder") from error

    def write_json(self, name: str, content: Any, indent: int | None = 2) -> None:
        storage.write(self.path(name), json.dumps(content, indent=indent, ensure_ascii=False).encode() + b"\n")

    def record_if_there(self) -> dict[str, Any] | None:
        record: dict[str, Any] | None = self.read_json(RUN_MARKER)
        if record is not None and (not isinstance(record, dict) or "format_version" not in record):
            raise InputError(f"{self}/{RUN_MARKER} is another program's; use another folder")
        if record and record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self} has format {record['format_version']}, from a newer wsod_ray; upgrade to open it")
        return record

    def record(self) -> dict[str, Any]:
        return self.record_if_there() or {}

    def record_with_results(self) -> dict[str, Any]:
        """Empty while the run holds nothing but its settings: after a refusal, the same --out takes corrected ones."""
        return self.record() if set(storage.names_in(self.url)) & set(RESULTS) else {}

    def update_record(self, **changes: Any) -> None:
        self.write_json(
            RUN_MARKER, {"format_version": FORMAT_VERSION, "score_threshold": None} | self.record() | changes
        )

    def check_is_ours(self) -> None:
        """Before anything is written: the folder is new, empty or a run."""
        if storage.is_local(self.url) and os.path.isfile(self.url):
            raise InputError(f"{self} is a file; give a folder as --out")
        if storage.is_web(self.url):
            raise InputError(f"{self} cannot be written to; give a folder on disk or in a bucket as --out")
        foreign = [name for name in storage.names_in(self.url) if name not in OWN_BEFORE_RECORD and name[0] != "."]
        if foreign and RUN_MARKER not in foreign:
            raise InputError(f"{self} is not empty and is no run; give a new folder as --out")

    def threshold(self, given: float | None = None) -> float:
        threshold = self.record()["score_threshold"] if given is None else given
        if threshold is None:
            raise InputError(f"{self} has no labels yet; run its command again to finish the fit")
        if not 0 <= threshold <= 1:
            raise InputError(f"--score-threshold {threshold} must lie between 0 and 1")
        return float(threshold)

    def fix_threshold(self, given: float | None) -> float:
        """Once the model is there, record the threshold that counts: the given one, or else the model's."""
        if self.record()["score_threshold"] is None:
            self.update_record(score_threshold=self.finished_card()["score_threshold"] if given is None else given)
        return self.threshold()

    # The model

    def model_card(self) -> dict[str, Any] | None:
        """The model without its weights. Written last, so it marks a finished fit."""
        card: dict[str, Any] | None = self.read_json("model/model.json")
        return card

    def save_model(self, model: Model) -> None:
        weights = safetensors.numpy.save(model.weights)
        card = {"score_threshold": model.score_threshold, "facts": model.facts, "settings": model.settings}
        digest = hashlib.sha256(weights + json.dumps(card, sort_keys=True).encode()).hexdigest()
        storage.write(self.path("model/weights.safetensors"), weights)
        self.write_json("model/model.json", {"format_version": FORMAT_VERSION, "digest": digest, **card})

    def finished_card(self) -> dict[str, Any]:
        if (card := self.model_card()) is None:
            raise InputError(f"{self} holds no finished model; run its command again to finish the fit")
        return card

    def model_settings(self) -> dict[str, Any]:
        """What `--model` takes from this run: the settings that it labelled with, which may not be the fit's."""
        return dict(self.finished_card()["settings"] | self.record()["settings"])

    def load_model(self) -> Model:
        card = self.finished_card()
        weights = safetensors.numpy.load(storage.read(self.path("model/weights.safetensors")))
        return Model(weights, card["score_threshold"], card["facts"], card["settings"])

    def classes(self) -> list[str]:
        facts = self.finished_card()["facts"]
        return [self.record()["settings"]["name"]] if "diameter" in facts else list(facts["classes"])

    def diameter(self) -> Diameter | None:
        """Of the particle, in a run of particles."""
        card = self.model_card()
        if not card or "diameter" not in card["facts"]:
            return None
        return diameter_for(card["facts"], card["settings"], self.record()["settings"].get("diameter"))

    def copy_model_from(self, other: "Run") -> None:
        for name in ("model/weights.safetensors", "model/model.json"):
            storage.write(self.path(name), storage.read(other.path(name)))

    # The manifest and the labels

    def manifest(self) -> Manifest:
        data = storage.read_if_there(self.path("manifest.parquet"))
        return Manifest.empty() if data is None else Manifest(_read_parquet(data))

    def save_manifest(self, manifest: Manifest) -> None:
        storage.write(self.path("manifest.parquet"), _as_parquet(manifest.table))

    def _shard_path(self, number: int) -> str:
        return self.path(f"labels/shard-{number:06}.parquet")

    def committed_shards(self) -> list[int]:
        matches = (re.fullmatch(r"shard-(\d+)\.parquet", name) for name in storage.names_in(self.path("labels")))
        return [int(match[1]) for match in matches if match]

    def commit_shard(self, number: int, table: pa.Table, fingerprint: str, threshold: float) -> ShardState:
        scores = table["objects"].combine_chunks().flatten().field("score").to_numpy()
        failed = len(table) - table["error"].null_count
        state = ShardState(fingerprint, len(table), failed, int((scores.astype(float) >= threshold).sum()))
        storage.write(self._shard_path(number), _as_parquet(table, {"wsod_ray": json.dumps(vars(state))}))
        return state

    def read_shard(self, number: int, columns: list[str] | None = None) -> pa.Table:
        data = storage.read_if_there(self._shard_path(number))
        return rows.SCHEMA.empty_table() if data is None else _read_parquet(data, columns)

    def shard_states(self) -> dict[int, ShardState]:
        def state(number: int) -> ShardState | None:
            try:
                footer = pq.read_metadata(pa.BufferReader(_footer(self._shard_path(number))))
                return ShardState(**json.loads(footer.metadata[b"wsod_ray"]))
            except (pa.ArrowException, KeyError):  # damaged or edited since its commit, so it is labelled again
                return None

        numbers = self.committed_shards()
        with ThreadPoolExecutor(1 if storage.is_local(self.url) else REQUESTS_AT_ONCE) as pool:
            return {number: found for number, found in zip(numbers, pool.map(state, numbers), strict=True) if found}

    def rows(self) -> Iterator[rows.Row]:
        """Every image's row, with only a few shards in memory."""
        for table in read_ahead(self.read_shard, self.committed_shards(), threads=4, ahead=4):
            yield from rows.from_table(table)

    # Class activation maps, kept for the few images that the report shows

    def _activation_path(self, image: str) -> str:
        return self.path(f"activations/{hashlib.sha256(image.encode()).hexdigest()[:24]}.npz")

    def save_activation(self, image: str, activation: Array) -> None:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, cam=(activation * 255).round().astype(np.uint8))
        storage.write(self._activation_path(image), buffer.getvalue())

    def activation(self, image: str) -> Array | None:
        """(h, w) uint8."""
        data = storage.read_if_there(self._activation_path(image))
        return None if data is None else np.load(io.BytesIO(data))["cam"]


def _footer(url: str) -> bytes:
    """A Parquet file ends in its footer, the footer's length and four magic bytes."""
    tail = storage.read(url, -(1 << 14))
    needed = int.from_bytes(tail[-8:-4], "little") + 8
    return tail if needed <= len(tail) else storage.read(url)


def _read_parquet(data: bytes, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def _as_parquet(table: pa.Table, metadata: dict[str, str] | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
    return bytes(sink.getvalue())
