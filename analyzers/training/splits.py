"""Dividing cases by patient, with both classes in every part."""

from collections.abc import Collection, Sequence
from math import ceil

from sklearn.model_selection import StratifiedKFold, train_test_split

from analyzers.models.card import Counts
from analyzers.training.labels import Row, column_name
from analyzers.training.recipe import Recipe, TrainingError


def patient_counts(rows: Sequence[Row]) -> Counts:
    """A patient is positive if any of their cases is."""
    _, affected = _patients(rows)
    return Counts(positive=sum(affected), negative=len(affected) - sum(affected))


def case_counts(rows: Sequence[Row]) -> Counts:
    return Counts(positive=sum(row.label for row in rows), negative=sum(not row.label for row in rows))


def rows_in_scope(rows: Sequence[Row], recipe: Recipe) -> list[Row]:
    """Return the rows that the recipe's `only` lets in, given that they have the columns it names."""
    for column in (*recipe.only, *recipe.balance_within):
        if column_name(column) not in rows[0].extra:
            raise TrainingError(f"The recipe uses a column {column!r}, which the labels do not have.")
    allowed = {column: {value.casefold() for value in values} for column, values in recipe.only.items()}
    return [row for row in rows if all(cell(row, column) in allowed[column] for column in allowed)]


def cell(row: Row, column: str) -> str:
    return row.extra[column_name(column)].casefold()


def set_aside(rows: Sequence[Row], recipe: Recipe, seen: Collection[str] = ()) -> set[str]:
    """Choose the test patients, but none of those `seen` by the model that training starts from."""
    wanted = ceil(recipe.test_share * len({row.patient for row in rows}))
    patients, affected = _patients([row for row in rows if row.patient not in seen])
    if not 0 < wanted < len(patients) - 1:
        return set(patients[:wanted])
    can_stratify = min(wanted, affected.count(True), affected.count(False)) >= 2
    classes = affected if can_stratify else None
    return set(train_test_split(patients, test_size=wanted, stratify=classes, random_state=recipe.seed)[1])


def deal_folds(rows: Sequence[Row], recipe: Recipe) -> dict[str, int]:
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


def _patients(rows: Sequence[Row]) -> tuple[list[str], list[bool]]:
    patients, affected = sorted({row.patient for row in rows}), {row.patient for row in rows if row.label}
    return patients, [patient in affected for patient in patients]
