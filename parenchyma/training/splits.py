"""Splits the cases by patient into a test set and cross-validation folds, stratified by class."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from sklearn.model_selection import StratifiedKFold, train_test_split

from analyzers.models.card import Counts
from parenchyma.csv_input import column_name
from parenchyma.training.labels import LabelledCase
from parenchyma.training.preprocessing import CachedCase, DeclinedCase
from parenchyma.training.recipe import Recipe, TrainingError


@dataclass(frozen=True)
class DataSplit:
    training: Sequence[CachedCase]
    folds: Mapping[str, int]  # each training patient's fold, from 1
    test: Sequence[LabelledCase]  # including declined cases, so that `evaluate` counts them
    declined: Sequence[DeclinedCase]

    @property
    def training_rows(self) -> list[LabelledCase]:
        return [case.row for case in self.training]

    def in_fold(self, fold: int) -> list[CachedCase]:
        return [case for case in self.training if self.folds[case.row.patient] == fold]

    def outside_fold(self, fold: int) -> list[CachedCase]:
        return [case for case in self.training if self.folds[case.row.patient] != fold]


def patient_counts(rows: Sequence[LabelledCase]) -> Counts:
    _, labels = _patients_and_labels(rows)
    return Counts(positive=sum(labels), negative=len(labels) - sum(labels))


def case_counts(rows: Sequence[LabelledCase]) -> Counts:
    return Counts(positive=sum(row.label for row in rows), negative=sum(not row.label for row in rows))


def column_value(row: LabelledCase, column: str) -> str:
    return row.extra[column_name(column)].casefold()


def filter_rows(rows: Sequence[LabelledCase], recipe: Recipe) -> list[LabelledCase]:
    """Check that the labels have the columns that the recipe names, and apply its `only` filter."""
    for column in (*recipe.only, *recipe.balance_within):
        if column_name(column) not in rows[0].extra:
            raise TrainingError(f"The recipe uses a column {column!r}, which the labels do not have.")
    allowed = {column: {value.casefold() for value in values} for column, values in recipe.only.items()}
    return [row for row in rows if all(column_value(row, column) in allowed[column] for column in allowed)]


def choose_test_patients(
    rows: Sequence[LabelledCase], recipe: Recipe, seen: Collection[str] = ()
) -> set[str]:
    """Never choose one of the `seen` patients, whom the starting model was trained on."""
    wanted = ceil(recipe.test_share * len({row.patient for row in rows}))
    patients, labels = _patients_and_labels([row for row in rows if row.patient not in seen])
    if not 0 < wanted < len(patients) - 1:
        return set(patients[:wanted])
    strata = labels if min(wanted, labels.count(True), labels.count(False)) >= 2 else None
    return set(train_test_split(patients, test_size=wanted, stratify=strata, random_state=recipe.seed)[1])


def training_cases(
    cases: Iterable[CachedCase | DeclinedCase], test_patients: Collection[str]
) -> list[CachedCase]:
    """Return the cases to train on, in an order that does not depend on the order of the labels file."""
    by_content: dict[Path, CachedCase] = {}
    for case in cases:
        if isinstance(case, CachedCase) and (first := by_content.setdefault(case.file, case)) is not case:
            raise TrainingError(
                f"Line {case.row.line} is a copy of the images on line {first.row.line}. Keep one."
            )
    kept = [case for case in by_content.values() if case.row.patient not in test_patients]
    return sorted(kept, key=lambda case: (case.row.patient, case.row.paths))


def assign_folds(rows: Sequence[LabelledCase], recipe: Recipe) -> dict[str, int]:
    """Return each patient's fold, from 1."""
    counts = patient_counts(rows)
    if min(counts.positive, counts.negative) < recipe.folds:
        raise TrainingError(
            f"{recipe.folds} folds need {recipe.folds} patients of each class, and {counts.positive} with "
            f"the finding and {counts.negative} without are left to train on. Add cases, or use fewer folds."
        )
    patients, labels = _patients_and_labels(rows)
    folds = StratifiedKFold(recipe.folds, shuffle=True, random_state=recipe.seed).split(patients, labels)
    return {patients[index]: fold for fold, (_, members) in enumerate(folds, 1) for index in members}


def _patients_and_labels(rows: Sequence[LabelledCase]) -> tuple[list[str], list[bool]]:
    """A patient is positive if any of their cases is."""
    patients, positive = sorted({row.patient for row in rows}), {row.patient for row in rows if row.label}
    return patients, [patient in positive for patient in patients]
