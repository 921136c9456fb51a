"""Chooses the cut-off, and gathers the metrics that the report, figures.json and the terminal all show."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import compress
from pathlib import Path

import numpy as np
from sklearn.metrics import brier_score_loss

from analyzers.models.card import Card
from analyzers.models.store import is_starter, read_card, validation_record, without_foreign_validation
from parenchyma.csv_input import column_name
from parenchyma.evaluation import metrics
from parenchyma.training.auc import ClassCounts, Estimate, ScoredCases, auc, youden_cutoff
from parenchyma.training.labels import LabelledCase, describe_lines
from parenchyma.training.model_folder import lacks_roster, read_roster, trained_on
from parenchyma.training.preprocessing import is_picture_file, is_prm_file

CUTOFF_FOLDS = 3  # one fold of the patients is used to choose a new cut-off, and the others to measure it


class TooFewCasesError(Exception):
    """Every case of one class was declined."""


@dataclass(frozen=True)
class Prediction:
    row: LabelledCase
    score: float | None  # None if the case was declined
    reason: str = ""  # why it was declined
    measurements: Mapping[str, float] = field(default_factory=dict)


class CutoffSource(StrEnum):
    VALIDATION = "validation"
    TRAINING = "training"
    THIS_COHORT = "this_cohort"


@dataclass(frozen=True)
class Cutoff:
    value: float
    source: CutoffSource
    tuning_cases: tuple[LabelledCase, ...] = ()  # the cases of this evaluation that were used to choose it


@dataclass(frozen=True)
class DeclineReason:
    reason: str
    cases: ClassCounts


@dataclass(frozen=True)
class EvaluationSummary:
    """The field names, apart from `card`, are keys of figures.json."""

    card: Card
    lacks_roster: bool  # so it cannot be checked that the model was not trained on these patients
    is_forced: bool  # the acquisition limits were lifted
    unchecked_pictures: int  # scored cases that are picture files, and so skip the checks on DICOM tags
    precomputed_map_count: int  # scored cases that are precomputed response maps, which may be simulated
    patients: ClassCounts  # with a score
    cases: ClassCounts
    declined_cases: ClassCounts
    refusals: list[DeclineReason]  # the commonest first
    auc: Estimate
    cutoff: Cutoff | None  # None if there are too few patients to choose one
    decisions: metrics.CutoffMetrics | None  # on the patients who were not used to choose the cut-off
    predictive_values: list[metrics.PredictiveValues]  # of that cut-off, at other prevalences
    baseline: metrics.Baseline | None
    groups: dict[str, list[metrics.Subgroup]]  # by column
    brier_score: float
    roc: metrics.RocCurve
    calibration: list[metrics.CalibrationBin]


def summarize(
    folder: Path, predictions: Sequence[Prediction], *, by: Sequence[str], new_cutoff: bool, is_forced: bool
) -> EvaluationSummary:
    card = without_foreign_validation(read_card(folder))
    scored = [each for each in predictions if each.score is not None]
    declined = [each for each in predictions if each.score is None]
    rows, measurements = [each.row for each in scored], [each.measurements for each in scored]
    cases = ScoredCases.of(rows, np.array([each.score for each in scored]))
    if (auc_estimate := auc(cases)) is None:
        raise TooFewCasesError(_describe_missing_class(declined, cases))
    cutoff = (None if new_cutoff else _existing_cutoff(folder, card, rows)) or _choose_cutoff(cases, rows)
    independent = ~np.isin(cases.patients, [row.patient for row in cutoff.tuning_cases] if cutoff else [])
    cutoff_value = cutoff.value if cutoff else None
    decisions = metrics.at_cutoff(cases.where(independent), cutoff.value) if cutoff else None
    return EvaluationSummary(
        card=card,
        lacks_roster=lacks_roster(folder),
        is_forced=is_forced,
        unchecked_pictures=sum(card.input.kind == "radiograph" and is_picture_file(r.paths[0]) for r in rows),
        precomputed_map_count=sum(is_prm_file(row.paths, card.input) for row in rows),
        patients=cases.patient_counts,
        cases=cases.case_counts,
        declined_cases=ClassCounts.of([each.row.label for each in declined]),
        refusals=_count_reasons(declined),
        auc=auc_estimate,
        cutoff=cutoff,
        decisions=decisions,
        predictive_values=metrics.predictive_values(decisions),
        baseline=metrics.compare_with_baseline(cases, measurements) if card.task == "copd" else None,
        groups={
            name: metrics.by_subgroup([row.extra[name] for row in rows], cases, cutoff_value, independent)
            for name in map(column_name, by)
        },
        brier_score=float(brier_score_loss(cases.labels, cases.scores)),
        roc=metrics.roc(cases),
        calibration=metrics.calibration(cases),
    )


def _existing_cutoff(folder: Path, card: Card, rows: Sequence[LabelledCase]) -> Cutoff | None:
    """Return the card's cut-off if it came from this site's patients. One from elsewhere seldom applies."""
    if card.validation:
        tuning_cases = tuple(trained_on(validation_record(card), rows))
        return Cutoff(card.validation.cutoff, CutoffSource.VALIDATION, tuning_cases)
    is_trained_here = not is_starter(folder) and any(entry.patients for entry in read_roster(folder))
    if card.cutoff is not None and is_trained_here:
        return Cutoff(card.cutoff, CutoffSource.TRAINING)
    return None


def _choose_cutoff(cases: ScoredCases, rows: Sequence[LabelledCase]) -> Cutoff | None:
    if cases.patient_counts.smaller_class_count < CUTOFF_FOLDS:
        return None
    is_tuning = cases.folds(CUTOFF_FOLDS) == CUTOFF_FOLDS - 1
    tuning_cases = tuple(compress(rows, is_tuning))
    return Cutoff(youden_cutoff(cases.where(is_tuning)), CutoffSource.THIS_COHORT, tuning_cases)


def _count_reasons(declined: Sequence[Prediction]) -> list[DeclineReason]:
    labels_by_reason = defaultdict(list)
    for each in declined:
        labels_by_reason[each.reason].append(each.row.label)
    commonest = sorted(labels_by_reason, key=lambda reason: (-len(labels_by_reason[reason]), reason))
    return [DeclineReason(reason, ClassCounts.of(labels_by_reason[reason])) for reason in commonest]


def _describe_missing_class(declined: Sequence[Prediction], cases: ScoredCases) -> str:
    label = not cases.case_counts.present
    lost = [each for each in declined if each.row.label == label]
    return (
        f"Every case with the label {int(label)} was declined ({describe_lines([e.row for e in lost])}), "
        f"so the classes cannot be compared. The first reason: {lost[0].reason}"
    )
