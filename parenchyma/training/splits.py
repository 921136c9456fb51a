"""A cohort, preprocessed and divided into test patients and training folds."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from sklearn.model_selection import StratifiedKFold, train_test_split

from analyzers.models.card import Counts
from parenchyma.training.labels import LabelledCase, column_name
from parenchyma.training.preprocessing import CachedCase, DeclinedCase
from parenchyma.training.recipe import Recipe, TrainingError


@dataclass(frozen=True)
class DataSplit:
    training: Sequence[CachedCase]
    folds: Mapping[str, int]  # by patient, from 1
    test: Sequence[LabelledCase]  # declined ones too, so that `evaluate` counts them
    declined: Sequence[DeclinedCase]

    @property
    def training_rows(self) -> list[LabelledCase]:
        return [case.row for case in self.training]

    def held_out(self, fold: int) -> list[CachedCase]:
        return [case for case in self.training if self.folds[case.row.patient] == fold]

    def outside(self, fold: int) -> list[CachedCase]:
        return [case for case in self.training if self.folds[case.row.patient] != fold]


def training_cases(
    cases: Iterable[CachedCase | DeclinedCase], test_patients: Collection[str]
) -> list[CachedCase]:
    """Return the cases to train on, in an order that sorting the labels does not change."""
    by_content: dict[Path, CachedCase] = {}
    for case in cases:
        if isinstance(case, CachedCase) and (first := by_content.setdefault(case.file, case)) is not case:
            raise TrainingError(
                f"Line {case.row.line} is a copy of the images on line {first.row.line}. Keep one."
            )
    kept = [case for case in by_content.values() if case.row.patient not in test_patients]
    return sorted(kept, key=lambda case: (case.row.patient, case.row.paths))


# MERGED: Dividing cases by patient, with both classes in every part.


def patient_counts(rows: Sequence[LabelledCase]) -> Counts:
    """A patient is positive if any of their cases is."""
    _, affected = _patients(rows)
    return Counts(positive=sum(affected), negative=len(affected) - sum(affected))


def case_counts(rows: Sequence[LabelledCase]) -> Counts:
    return Counts(positive=sum(row.label for row in rows), negative=sum(not row.label for row in rows))


def rows_in_scope(rows: Sequence[LabelledCase], recipe: Recipe) -> list[LabelledCase]:
    """Return the rows that the recipe's `only` lets in, given that they have the columns it names."""
    for column in (*recipe.only, *recipe.balance_within):
        if column_name(column) not in rows[0].extra:
            raise TrainingError(f"The recipe uses a column {column!r}, which the labels do not have.")
    allowed = {column: {value.casefold() for value in values} for column, values in recipe.only.items()}
    return [row for row in rows if all(cell(row, column) in allowed[column] for column in allowed)]


def cell(row: LabelledCase, column: str) -> str:
    return row.extra[column_name(column)].casefold()


def set_aside(rows: Sequence[LabelledCase], recipe: Recipe, seen: Collection[str] = ()) -> set[str]:
    """Choose the test patients, but none of those `seen` by the model that training starts from."""
    wanted = ceil(recipe.test_share * len({row.patient for row in rows}))
    patients, affected = _patients([row for row in rows if row.patient not in seen])
    if not 0 < wanted < len(patients) - 1:
        return set(patients[:wanted])
    can_stratify = min(wanted, affected.count(True), affected.count(False)) >= 2
    classes = affected if can_stratify else None
    return set(train_test_split(patients, test_size=wanted, stratify=classes, random_state=recipe.seed)[1])


def deal_folds(rows: Sequence[LabelledCase], recipe: Recipe) -> dict[str, int]:
    """Return each patient's fold, from 1."""
    counts = patient_counts(rows)
    if min(counts.positive, counts.negative) < recipe.folds:
        raise TrainingError(
            f"{recipe.folds} folds need {recipe.folds} patients of each class, and {counts.positive} with "
            f"the finding and {counts.negative} without are left to train on. Add cases, or use fewer folds."
        )
    patients, affected = _patients(rows)
    folds = StratifiedKFold(recipe.folds, shuffle=True, random_state=recipe.seed).split(patients, affected)
    return {patients[index]: fold for fold, (_, held_out) in enumerate(folds, 1) for index in held_out}


def _patients(rows: Sequence[LabelledCase]) -> tuple[list[str], list[bool]]:
    patients, affected = sorted({row.patient for row in rows}), {row.patient for row in rows if row.label}
    return patients, [patient in affected for patient in patients]
