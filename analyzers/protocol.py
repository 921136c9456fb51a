"""What an analyzer is, what it is given, and how the installed ones are found."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from analyzers.dicom.instances import Instance
from analyzers.dicom.studies import Study
from analyzers.results import Result
from analyzers.thresholds import Thresholds

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    device: str = "auto"  # or "cpu", "cuda"
    force: bool = False  # lift the acquisition limits
    maps: bool = False  # keep voxel maps in the findings
    # By role: a series' UID, number or description, or a NIfTI file's path.
    series: Mapping[str, str] = field(default_factory=dict)
    masks: Mapping[str, Path] = field(default_factory=dict)  # a role, or "lobes": the file to use
    models: Mapping[str, Path | None] = field(default_factory=dict)  # task: a folder in place of its starter
    thresholds: Thresholds = field(default_factory=Thresholds)


@dataclass
class Case:
    """One study under analysis. Analyzers share its clock and their common work."""

    study: Study
    options: Options
    on_stage: Callable[[str], None]
    results: list[Result] = field(default_factory=list)  # of the analyzers that ran before
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _shared: dict[Callable[["Case"], Any], Any] = field(default_factory=dict)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.on_stage(name)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def shared(self, compute: Callable[["Case"], T]) -> T:
        """Return `compute(self)`, computed once for the case."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return cast(T, self._shared[compute])


class Analyzer(Protocol):
    """The listener loads these too, so only `run` may import torch."""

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
