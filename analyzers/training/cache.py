"""Preprocessed cases on disk, so that a pair is registered once for any number of runs."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.inputs.loading import load_sample
from analyzers.models.card import InputSpec
from analyzers.output import write_atomically
from analyzers.product import VERSION
from analyzers.protocol import Options
from analyzers.training.digests import content_digest
from analyzers.training.labels import Row


@dataclass(frozen=True)
class Prepared:
    """A case whose input waits on disk, since a cohort of volumes does not fit in memory."""

    row: Row
    file: Path  # named after the case's content and its preprocessing
    measurements: Mapping[str, float]

    def load(self) -> Tensor:
        return load_file(self.file)["input"]


@dataclass(frozen=True)
class Declined:
    row: Row
    reason: str


def cached_samples(
    rows: Iterable[Row], spec: InputSpec, options: Options, folder: Path
) -> Iterator[Prepared | Declined]:
    """Yield each row's outcome in turn, preprocessing only what `folder` does not hold yet."""
    for row in rows:
        key = [VERSION, spec.model_dump_json(), options.force, *map(content_digest, row.paths)]
        file = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.safetensors"
        try:
            yield _read(row, file)
        except (FileNotFoundError, SafetensorError):
            write_atomically(file, _preprocessed(row, spec, options))
            yield _read(row, file)


def _preprocessed(row: Row, spec: InputSpec, options: Options) -> bytes:
    try:
        sample = load_sample(row.paths, spec, options)
    except (UnfitInputError, NotApplicableError) as refusal:
        return save({}, {"declined": str(refusal)})
    return save(
        {"input": sample.input.cpu().contiguous()}, {"measurements": json.dumps({**sample.measurements})}
    )


def _read(row: Row, file: Path) -> Prepared | Declined:
    with safe_open(file, "pt") as content:
        notes = content.metadata()
    if "declined" in notes:
        return Declined(row, notes["declined"])
    return Prepared(row, file, json.loads(notes["measurements"]))
