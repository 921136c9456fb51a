"""The cut-off that a model is judged at, and the patients who chose it and so cannot judge it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from analyzers.evaluation.cohort import Cohort
from analyzers.evaluation.figures import youden_cutoff
from analyzers.models.card import Card
from analyzers.models.store import is_starter, validation_record
from analyzers.training.labels import Row
from analyzers.training.roster import read_roster, trained_on

PARTS = 3  # one part of the patients chooses a new cut-off, and the others measure it


class Origin(StrEnum):
    VALIDATION = "validation"
    TRAINING = "training"
    THIS_COHORT = "this_cohort"


@dataclass(frozen=True)
class Cutoff:
    value: float
    origin: Origin
    choosers: tuple[Row, ...] = ()  # those of this cohort's cases that had a part in choosing it


def cards_cutoff(folder: Path, card: Card, rows: Sequence[Row]) -> Cutoff | None:
    """Return the card's cut-off if this site's patients chose it: one from elsewhere seldom carries over."""
    if card.validation:
        return Cutoff(
            card.validation.cutoff, Origin.VALIDATION, tuple(trained_on(validation_record(card), rows))
        )
    is_ours = not is_starter(folder) and any(cohort.patients for cohort in read_roster(folder))
    if card.cutoff is not None and is_ours:
        return Cutoff(card.cutoff, Origin.TRAINING)
    return None


def new_cutoff(cohort: Cohort, rows: Sequence[Row]) -> Cutoff | None:
    if cohort.patient_counts.fewest < PARTS:
        return None
    chooses = cohort.folds(PARTS) == PARTS - 1
    choosers = tuple(row for row, is_chooser in zip(rows, chooses, strict=True) if is_chooser)
    return Cutoff(youden_cutoff(cohort.where(chooses)), Origin.THIS_COHORT, choosers)
