"""From labelled rows to scores, for patients whom the model has never seen."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np

from analyzers.dicom.studies import is_volume_file
from analyzers.models.card import Card, InputSpec
from analyzers.models.store import is_starter, read_card, validation_record, without_foreign_validation
from analyzers.protocol import Options
from parenchyma.evaluation.metrics import Baseline, Group, compare_with_baseline, figures_by
from parenchyma.training import auc as figures
from parenchyma.training.auc import (
    CalibrationBin,
    ClassCounts,
    Decisions,
    Estimate,
    Roc,
    ScoredCases,
    youden_cutoff,
)
from parenchyma.training.labels import MOST_MISTAKES_NAMED, LabelledCase, LabelsError, column_name
from parenchyma.training.model_folder import lacks_roster, read_roster, trained_on
from parenchyma.training.preprocessing import is_picture


@dataclass(frozen=True)
class Prediction:
    row: LabelledCase
    score: float | None  # None if the case was declined
    reason: str = ""  # why it was
    measurements: Mapping[str, float] = field(default_factory=dict)


def refuse_seen_patients(folder: Path, rows: Sequence[LabelledCase]) -> None:
    if seen := trained_on(folder, rows):
        raise LabelsError(
            f"{read_card(folder).name} was trained on {len({row.patient for row in seen})} of these "
            "patients, known by their IDs or their files, so its figures would be too good. "
            f"Remove {lines_of(seen)}, or use the test patients that `train` set aside."
        )


def predict_cases(
    folder: Path, rows: Sequence[LabelledCase], options: Options, cache: Path
) -> Iterator[Prediction]:
    """Score each row as the node would. Preprocessed cases are kept in `cache`."""
    from analyzers.models.inference import load_model  # torch is slow to import
    from parenchyma.training.preprocessing import DeclinedCase, cached_samples

    refuse_seen_patients(folder, rows)
    model, first_with = load_model(folder, options.device), dict[Path, LabelledCase]()
    for case in cached_samples(rows, model.card.input, options, cache):
        if isinstance(case, DeclinedCase):
            yield Prediction(case.row, None, case.reason)
        elif (first := first_with.setdefault(case.file, case.row)) is not case.row:
            raise LabelsError(f"Line {case.row.line} is a copy of the images on line {first.line}. Keep one.")
        else:
            yield Prediction(case.row, float(model.predict(case.load()[None])[0]), "", case.measurements)


def lines_of(rows: Sequence[LabelledCase]) -> str:
    named = ", ".join(str(row.line) for row in rows[:MOST_MISTAKES_NAMED])
    more = len(rows) - MOST_MISTAKES_NAMED
    return f"line{'s' * (len(rows) > 1)} {named}" + f" and {more} more" * (more > 0)


# MERGED: The cut-off that a model is judged at, and the patients who chose it and so cannot judge it.


PARTS = 3  # one part of the patients chooses a new cut-off, and the others measure it


class Origin(StrEnum):
    VALIDATION = "validation"
    TRAINING = "training"
    THIS_COHORT = "this_cohort"


@dataclass(frozen=True)
class Cutoff:
    value: float
    origin: Origin
    choosers: tuple[LabelledCase, ...] = ()  # those of this cohort's cases that had a part in choosing it


def cards_cutoff(folder: Path, card: Card, rows: Sequence[LabelledCase]) -> Cutoff | None:
    """Return the card's cut-off if this site's patients chose it: one from elsewhere seldom carries over."""
    if card.validation:
        return Cutoff(
            card.validation.cutoff, Origin.VALIDATION, tuple(trained_on(validation_record(card), rows))
        )
    is_ours = not is_starter(folder) and any(cohort.patients for cohort in read_roster(folder))
    if card.cutoff is not None and is_ours:
        return Cutoff(card.cutoff, Origin.TRAINING)
    return None


def new_cutoff(cohort: ScoredCases, rows: Sequence[LabelledCase]) -> Cutoff | None:
    if cohort.patient_counts.fewest < PARTS:
        return None
    chooses = cohort.folds(PARTS) == PARTS - 1
    choosers = tuple(row for row, is_chooser in zip(rows, chooses, strict=True) if is_chooser)
    return Cutoff(youden_cutoff(cohort.where(chooses)), Origin.THIS_COHORT, choosers)


# MERGED: Cases that a labels file may name, and that the node never receives.


def count_pictures(rows: Sequence[LabelledCase], spec: InputSpec) -> int:
    """Count the picture files, which skip the checks that a DICOM radiograph must pass."""
    return sum(spec.kind == "radiograph" and is_picture(row.paths[0]) for row in rows)


def count_ready_maps(rows: Sequence[LabelledCase], spec: InputSpec) -> int:
    """Count the response maps, which skip our segmentation and registration, and may be simulated."""
    return sum(spec.kind == "prm" and len(row.paths) == 1 and is_volume_file(row.paths[0]) for row in rows)


# MERGED: All that an evaluation finds. The report, the JSON file and the terminal each show this.


class TooFewCasesError(Exception):
    """So many cases were declined that a class has none left."""


@dataclass(frozen=True)
class DeclineReason:
    reason: str
    cases: ClassCounts


@dataclass(frozen=True)
class EvaluationSummary:
    card: Card
    lacks_roster: bool  # so nothing shows that the model never saw these patients
    is_forced: bool  # the acquisition limits were lifted
    unchecked_pictures: int  # of the scored cases
    ready_maps: int  # of the scored cases
    patients: ClassCounts  # with a score
    cases: ClassCounts
    declined_cases: ClassCounts
    refusals: list[DeclineReason]  # the commonest first
    auc: Estimate
    cutoff: Cutoff | None  # None if there are too few patients to choose one
    decisions: Decisions | None  # of the patients who had no part in choosing the cut-off
    baseline: Baseline | None
    groups: dict[str, list[Group]]  # by column
    brier_score: float
    roc: Roc
    calibration: list[CalibrationBin]


def check_cohort(rows: Sequence[LabelledCase], by: Sequence[str] = ()) -> None:
    """Refuse what cannot be evaluated, before any time goes into scoring it."""
    if not _counts(rows).fewest:
        raise LabelsError(f"Every label is {int(rows[0].label)}. Add cases of the other class.")
    if unknown := [title for title in by if column_name(title) not in rows[0].extra]:
        further = ", ".join(rows[0].extra) or "they have none"
        raise LabelsError(f"The labels have no further column {unknown[0]!r}. Name one of theirs: {further}.")


def summarise(
    folder: Path,
    predictions: Sequence[Prediction],
    *,
    by: Sequence[str] = (),
    renew_cutoff: bool = False,
    is_forced: bool = False,
) -> EvaluationSummary:
    card = without_foreign_validation(read_card(folder))
    scored = [each for each in predictions if each.score is not None]
    declined = [each for each in predictions if each.score is None]
    rows, cohort = [each.row for each in scored], _cohort(scored)
    if (auc := figures.auc(cohort)) is None:
        raise TooFewCasesError(_why_too_few(declined, cohort))
    cutoff = (None if renew_cutoff else cards_cutoff(folder, card, rows)) or new_cutoff(cohort, rows)
    judged = ~np.isin(cohort.patients, [row.patient for row in cutoff.choosers] if cutoff else [])
    value = cutoff.value if cutoff else None
    return EvaluationSummary(
        card=card,
        lacks_roster=lacks_roster(folder),
        is_forced=is_forced,
        unchecked_pictures=count_pictures(rows, card.input),
        ready_maps=count_ready_maps(rows, card.input),
        patients=cohort.patient_counts,
        cases=cohort.case_counts,
        declined_cases=_counts([each.row for each in declined]),
        refusals=_refusals(declined),
        auc=auc,
        cutoff=cutoff,
        decisions=None if value is None else figures.decisions(cohort.where(judged), value),
        baseline=compare_with_baseline(cohort, [s.measurements for s in scored])
        if card.task == "copd"
        else None,
        groups={
            name: figures_by([row.extra[name] for row in rows], cohort, value, judged)
            for name in map(column_name, by)
        },
        brier_score=figures.brier_score(cohort),
        roc=figures.roc(cohort),
        calibration=figures.calibration(cohort),
    )


def _cohort(scored: Sequence[Prediction]) -> ScoredCases:
    return ScoredCases(
        np.array([each.row.patient for each in scored], str),
        np.array([each.row.label for each in scored], bool),
        np.array([each.score for each in scored], float),
    )


def _counts(rows: Sequence[LabelledCase]) -> ClassCounts:
    present = sum(row.label for row in rows)
    return ClassCounts(present, len(rows) - present)


def _refusals(declined: Sequence[Prediction]) -> list[DeclineReason]:
    by_reason = defaultdict(list)
    for each in declined:
        by_reason[each.reason].append(each.row)
    commonest = sorted(by_reason, key=lambda reason: (-len(by_reason[reason]), reason))
    return [DeclineReason(reason, _counts(by_reason[reason])) for reason in commonest]


def _why_too_few(declined: Sequence[Prediction], cohort: ScoredCases) -> str:
    label = not cohort.case_counts.present
    lost = [each for each in declined if each.row.label == label]
    return (
        f"Every case with the label {int(label)} was declined ({lines_of([each.row for each in lost])}), "
        f"so there is nothing to compare. The first: {lost[0].reason}"
    )
