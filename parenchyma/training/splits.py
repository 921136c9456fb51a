"""Splits the cases by patient into a test set and cross-validation folds, stratified by class."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from sklearn.model_selection import StratifiedKFold, train_test_split

from analyzers.models.card import Counts, InputSpec
from parenchyma.csv_input import column_name
from parenchyma.training.labels import LabelledCase, LabelsError
from parenchyma.training.preprocessing import CachedCase, DeclinedCase, is_prm_file
from parenchyma.training.recipe import Recipe, TrainingError

MIN_VALIDATION_PATIENTS = 50  # in each class
_TEST_SHARES = [percent / 100 for percent in range(5, 55, 5)]  # that may be suggested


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


def validation_obstacle(rows: Sequence[LabelledCase], spec: InputSpec) -> str:
    """Return why these cases cannot validate a model, whatever their scores, or "" if they can."""
    if count := sum(is_prm_file(row.paths, spec) for row in rows):
        return f"The node scores CT pairs, but the cases include precomputed response maps ({count:,})."
    counts = patient_counts(rows)
    if min(counts.positive, counts.negative) < MIN_VALIDATION_PATIENTS:
        needed = f"Validation needs {MIN_VALIDATION_PATIENTS} scored patients in each class"
        return f"{needed}, and there are {counts.positive} with the finding and {counts.negative} without."
    return ""


def split_warning(
    rows: Sequence[LabelledCase], usable: Sequence[LabelledCase], recipe: Recipe, seen: Collection[str]
) -> str:
    """Return why the `usable` rows of the test patients cannot validate the model, and the fix, or ""."""

    def obstacle(share: float) -> str:
        patients = choose_test_patients(rows, recipe.model_copy(update={"test_share": share}), seen)
        return validation_obstacle([row for row in usable if row.patient in patients], recipe.input)

    if not (problem := obstacle(recipe.test_share)):
        return ""
    share = next((each for each in _TEST_SHARES if not obstacle(each)), None)
    fix = (
        f"start again with --test-share {share} and another --out"
        if share
        else "you will need other patients"
    )
    return f"Training goes on, but its test patients cannot validate the model. {problem} To validate, {fix}."


def training_cases(
    cases: Iterable[CachedCase | DeclinedCase], test_patients: Collection[str]
) -> list[CachedCase]:
    """Return the cases to train on, in an order that does not depend on the order of the labels file."""
    kept = [case for case in cases if isinstance(case, CachedCase) and case.row.patient not in test_patients]
    return sorted(kept, key=lambda case: (case.row.patient, case.row.paths))


def refuse_copies(cases: Iterable[CachedCase | DeclinedCase]) -> Iterator[CachedCase | DeclinedCase]:
    """Pass the cases on, until one has the same images as an earlier one."""
    lines: dict[Path, int] = {}
    for case in cases:
        line = case.row.line
        if isinstance(case, CachedCase) and (first := lines.setdefault(case.file, line)) != line:
            raise LabelsError(f"Line {line} is a copy of the images on line {first}. Keep one.")
        yield case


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
