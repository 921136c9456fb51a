"""All that an evaluation finds. The report, the JSON file and the terminal each show this."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from analyzers.evaluation import figures
from analyzers.evaluation.baseline import Baseline, compare_with_baseline
from analyzers.evaluation.cohort import Cohort, Counts
from analyzers.evaluation.cutoff import Cutoff, cards_cutoff, new_cutoff
from analyzers.evaluation.figures import CalibrationBin, Decisions, Estimate, Roc
from analyzers.evaluation.groups import Group, figures_by
from analyzers.evaluation.scoring import Prediction, lines_of
from analyzers.evaluation.sources import count_pictures, count_ready_maps
from analyzers.models.card import Card
from analyzers.models.folder import read_card
from analyzers.models.store import as_known_here
from analyzers.training.labels import LabelsError, Row, column_name
from analyzers.training.roster import lacks_roster


class TooFewCasesError(Exception):
    """So many cases were declined that a class has none left."""


@dataclass(frozen=True)
class Refusal:
    reason: str
    cases: Counts


@dataclass(frozen=True)
class Summary:
    card: Card
    lacks_roster: bool  # so nothing shows that the model never saw these patients
    is_forced: bool  # the acquisition limits were lifted
    unchecked_pictures: int  # of the scored cases
    ready_maps: int  # of the scored cases
    patients: Counts  # with a score
    cases: Counts
    declined_cases: Counts
    refusals: list[Refusal]  # the commonest first
    auc: Estimate
    cutoff: Cutoff | None  # None if there are too few patients to choose one
    decisions: Decisions | None  # of the patients who had no part in choosing the cut-off
    baseline: Baseline | None
    groups: dict[str, list[Group]]  # by column
    brier_score: float
    roc: Roc
    calibration: list[CalibrationBin]


def check_cohort(rows: Sequence[Row], by: Sequence[str] = ()) -> None:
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
) -> Summary:
    card = as_known_here(read_card(folder))
    scored = [each for each in predictions if each.score is not None]
    declined = [each for each in predictions if each.score is None]
    rows, cohort = [each.row for each in scored], _cohort(scored)
    if (auc := figures.auc(cohort)) is None:
        raise TooFewCasesError(_why_too_few(declined, cohort))
    cutoff = (None if renew_cutoff else cards_cutoff(folder, card, rows)) or new_cutoff(cohort, rows)
    judged = ~np.isin(cohort.patients, [row.patient for row in cutoff.choosers] if cutoff else [])
    value = cutoff.value if cutoff else None
    return Summary(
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


def _cohort(scored: Sequence[Prediction]) -> Cohort:
    return Cohort(
        np.array([each.row.patient for each in scored], str),
        np.array([each.row.label for each in scored], bool),
        np.array([each.score for each in scored], float),
    )


def _counts(rows: Sequence[Row]) -> Counts:
    present = sum(row.label for row in rows)
    return Counts(present, len(rows) - present)


def _refusals(declined: Sequence[Prediction]) -> list[Refusal]:
    by_reason = defaultdict(list)
    for each in declined:
        by_reason[each.reason].append(each.row)
    commonest = sorted(by_reason, key=lambda reason: (-len(by_reason[reason]), reason))
    return [Refusal(reason, _counts(by_reason[reason])) for reason in commonest]


def _why_too_few(declined: Sequence[Prediction], cohort: Cohort) -> str:
    label = not cohort.case_counts.present
    lost = [each for each in declined if each.row.label == label]
    return (
        f"Every case with the label {int(label)} was declined ({lines_of([each.row for each in lost])}), "
        f"so there is nothing to compare. The first: {lost[0].reason}"
    )
