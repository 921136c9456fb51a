"""A cohort, preprocessed and divided into test patients and training folds."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from analyzers.training.cache import Declined, Prepared
from analyzers.training.labels import Row
from analyzers.training.recipe import TrainingError


@dataclass(frozen=True)
class Division:
    training: Sequence[Prepared]
    folds: Mapping[str, int]  # by patient, from 1
    test: Sequence[Row]  # declined ones too, so that `evaluate` counts them
    declined: Sequence[Declined]

    @property
    def training_rows(self) -> list[Row]:
        return [case.row for case in self.training]

    def held_out(self, fold: int) -> list[Prepared]:
        return [case for case in self.training if self.folds[case.row.patient] == fold]

    def outside(self, fold: int) -> list[Prepared]:
        return [case for case in self.training if self.folds[case.row.patient] != fold]


def training_cases(cases: Iterable[Prepared | Declined], test_patients: Collection[str]) -> list[Prepared]:
    """Return the cases to train on, in an order that sorting the labels does not change."""
    by_content: dict[Path, Prepared] = {}
    for case in cases:
        if isinstance(case, Prepared) and (first := by_content.setdefault(case.file, case)) is not case:
            raise TrainingError(
                f"Line {case.row.line} is a copy of the images on line {first.row.line}. Keep one."
            )
    kept = [case for case in by_content.values() if case.row.patient not in test_patients]
    return sorted(kept, key=lambda case: (case.row.patient, case.row.paths))
