"""The `Analyzer` protocol, the input that an analyzer is given, and how the installed ones are found."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from threading import Lock
from typing import Any, Protocol, TypeVar, cast

from analyzers.dicom.correction_tags import standard_tags
from analyzers.dicom.instances import Instance
from analyzers.dicom.studies import Study
from analyzers.results import Result
from analyzers.thresholds import Thresholds

log = logging.getLogger(__name__)

T = TypeVar("T")

# Torch, cuDNN and ITK report a lack of memory or a lost GPU as a RuntimeError.
RETRYABLE_ERRORS = (MemoryError, RuntimeError)


@dataclass(frozen=True)
class Options:
    device: str = "auto"  # or "cpu", "cuda", "cuda:1"
    force: bool = False  # lift the acquisition limits
    maps: bool = False  # keep voxel maps in the findings
    # By role: a series' UID, number or description, or a NIfTI file's path.
    series: Mapping[str, str] = field(default_factory=dict)
    masks: Mapping[str, Path] = field(default_factory=dict)  # a role, or "lobes": the file to use
    models: Mapping[str, Path | None] = field(default_factory=dict)  # task: a folder in place of its starter
    thresholds: Thresholds = field(default_factory=Thresholds)
    aligned_scan: bool = False  # keep `SecondScan.aligned`, for the console's viewer


@dataclass
class Case:
    """One study under analysis. All the analyzers of a study get the same `Case`."""

    study: Study
    options: Options
    on_stage: Callable[[str], None]
    results: list[Result] = field(default_factory=list)  # of the analyzers that ran before
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _shared: dict[Callable[["Case"], Any], Any] = field(default_factory=dict)
    is_worth_retrying: bool = False
    _stages: list[str] = field(default_factory=list)  # those in progress, since `_counted_until`
    _counted_until: float = 0.0
    _stage_lock: Lock = field(default_factory=Lock)

    def note_failure(self, error: Exception) -> None:
        """Report an error that was caught. The node retries the study if a new process might avoid it."""
        self.is_worth_retrying |= isinstance(error, RETRYABLE_ERRORS)

    @contextmanager
    def optional_step(self, name: str) -> Iterator[None]:
        """Log an error and go on after the block, for a step that a result can do without."""
        try:
            yield
        except Exception as error:
            self.note_failure(error)
            log.exception("%s failed on study %s", name, self.study.uid)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Report a stage to the progress display, and add its duration to `seconds`.

        Stages that run at the same time share that time equally, so that `seconds` adds up.
        """
        self.on_stage(name)
        self._count_seconds(self._stages.append, name)
        try:
            yield
        finally:
            self._count_seconds(self._stages.remove, name)

    def _count_seconds(self, change: Callable[[str], None], name: str) -> None:
        with self._stage_lock:
            since, self._counted_until = self._counted_until, time.perf_counter()
            for stage in self._stages:
                self.seconds[stage] += (self._counted_until - since) / len(self._stages)
            change(name)

    def shared(self, compute: Callable[["Case"], T]) -> T:
        """Return `compute(self)`. The value is cached, so that a later analyzer does not repeat the work."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return cast(T, self._shared[compute])

    def clear_shared(self) -> None:
        """Free the cached volumes now. They refer to the case, so they would otherwise wait for a full GC."""
        self._shared.clear()


class Analyzer(Protocol):
    """One analysis. The node's listening process loads analyzers too, so only `run` may import torch.

    An analyzer may also declare:

    - `quick: bool`: it takes about a second, so its studies never wait behind slow ones.
      Without it, an analyzer is quick on any image but a CT.
    - `window_hu: tuple[float, float]`: the lowest and highest HU that pictures of its CT results show.
      Without it, they use a lung window.
    - `tasks: tuple[str, ...]`: the model tasks that it scores, so that `parenchyma check` can list them.
    - `correction_tags(instance)`: the DICOM keywords that `run` reads from an image. If the image is sent
      again with one of them changed, the node analyses the study again. The patient, the study tags and
      a CT's geometry always count. Without it, the keywords are those of `standard_tags`.
    """

    name: str
    version: str
    takes: str  # "an inspiratory and an expiratory chest CT"
    gives: str  # "a parametric response map"
    series_needed: int  # a study with fewer of the series that it accepts waits longer for the rest
    fallback_for: str | None  # runs only if no analyzer up this chain is done or has failed

    def accepts(self, instance: Instance) -> bool:
        """Say from its header whether an image could be input."""

    def run(self, case: Case) -> list[Result]:
        """Pick series from the whole study and analyse them, or raise one of `analyzers.errors`."""


def is_quick(analyzer: Analyzer, instance: Instance) -> bool:
    return bool(getattr(analyzer, "quick", instance.modality != "CT"))


def correction_tags_of(analyzer: Analyzer | None, instance: Instance) -> Sequence[str]:
    return tuple(getattr(analyzer, "correction_tags", standard_tags)(instance))


@cache
def installed_analyzers() -> tuple[Analyzer, ...]:
    """Return the `parenchyma.analyzers` entry points, each after the analyzers that it is a fallback for."""
    analyzers: list[Analyzer] = [entry.load()() for entry in entry_points(group="parenchyma.analyzers")]
    preferred = preferred_analyzers(analyzers)
    return tuple(sorted(analyzers, key=lambda analyzer: (len(preferred[analyzer.name]), analyzer.name)))


def preferred_analyzers(analyzers: Iterable[Analyzer]) -> dict[str, list[str]]:
    """Return, by name, the chain of analyzers that each is a fallback for, nearest first."""
    parents = {analyzer.name: analyzer.fallback_for for analyzer in analyzers}
    chains: dict[str, list[str]] = {name: [] for name in parents}
    for name, chain in chains.items():
        parent = parents[name]
        while parent:
            if parent in chain:
                raise ValueError(f"The analyzer {parent} is a fallback for itself. Correct its fallback_for.")
            chain.append(parent)
            parent = parents.get(parent)
    return chains


def families_of(analyzers: Iterable[Analyzer]) -> dict[str, str]:
    """Return, by name, each analyzer's family: the name of the analyzer at the top of its chain."""
    return {name: [name, *chain][-1] for name, chain in preferred_analyzers(analyzers).items()}
