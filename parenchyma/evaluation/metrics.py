"""The baseline that a COPD network must beat: a logistic model on two percentages that every report has."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from parenchyma.training.auc import (
    ClassCounts,
    Decisions,
    Estimate,
    Flags,
    Roc,
    ScoredCases,
    auc,
    auc_gain,
    decisions,
    roc,
)

MEASURES = ("fsad_pct", "emphysema_pct")
FOLDS = 5


@dataclass(frozen=True)
class Baseline:
    auc: Estimate | None
    gain: Estimate  # the model's AUC minus the baseline's
    roc: Roc


def compare_with_baseline(
    cohort: ScoredCases, measurements: Sequence[Mapping[str, float]]
) -> Baseline | None:
    """Return None where the cases lack the measures, or a fold would lack a class."""
    if cohort.patient_counts.fewest < FOLDS or not all(key in m for m in measurements for key in MEASURES):
        return None
    rival = baseline_scores(cohort, measurements)
    return Baseline(auc(rival), auc_gain(cohort, rival), roc(rival))


def baseline_scores(cohort: ScoredCases, measurements: Sequence[Mapping[str, float]]) -> ScoredCases:
    """Score each case with a model fitted on other patients."""
    features = np.array([[each[key] for key in MEASURES] for each in measurements])
    # Unweighted, each fold's intercept would follow its prevalence, and that lowers a pooled AUC.
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    folds = PredefinedSplit(cohort.folds(FOLDS))
    probabilities = cross_val_predict(model, features, cohort.labels, cv=folds, method="predict_proba")
    return replace(cohort, scores=probabilities[:, 1])


# MERGED: Figures by a further column of the labels, such as scanner, sex or age.


MOST_GROUPS = 12
EMPTY, OTHERS = "(empty)", "(others)"

_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d+)?([eE][-+]?\d\d?)?")


@dataclass(frozen=True)
class Group:
    name: str
    patients: ClassCounts
    auc: Estimate | None  # None with one class
    decisions: Decisions | None


def figures_by(
    values: Sequence[str], cohort: ScoredCases, cutoff: float | None, judged: Flags
) -> list[Group]:
    """Return each group's figures. Those at the cut-off come from its `judged` cases alone."""
    return [
        Group(
            name,
            cohort.where(members).patient_counts,
            auc(cohort.where(members)),
            None if cutoff is None else decisions(cohort.where(members & judged), cutoff),
        )
        for name, members in grouped(values).items()
    ]


def grouped(values: Sequence[str]) -> dict[str, Flags]:
    """Group cases by their value in any letter case, or by quartile where the values are many numbers."""
    given = set(values) - {""}
    is_measure = len(given) > MOST_GROUPS and sum(map(_is_number, values)) > 0.8 * sum(map(bool, values))
    groups = _by_quartile(values) if is_measure else _by_value(values)
    empty = np.array([not value for value in values])
    for name, members in {OTHERS: ~np.any([empty, *groups.values()], axis=0), EMPTY: empty}.items():
        groups[name] = members | groups.get(name, False)
    return {name: members for name, members in groups.items() if members.any()}


def _by_value(values: Sequence[str]) -> dict[str, Flags]:
    keys = np.array([repr(_number(value)) if _is_number(value) else value.casefold() for value in values])
    commonest = [key for key, _ in Counter(sorted(filter(None, keys))).most_common(MOST_GROUPS)]
    commonest.sort(key=lambda key: (_number(key) if _is_number(key) else np.inf, key))
    return {values[int(np.argmax(keys == key))]: keys == key for key in commonest}


def _by_quartile(values: Sequence[str]) -> dict[str, Flags]:
    numbers = np.array([_number(value) if _is_number(value) else np.nan for value in values])
    edges = [-np.inf, *np.nanquantile(numbers, [0.25, 0.5, 0.75]), np.inf]
    quarters = [(low < numbers) & (numbers <= high) for low, high in pairwise(edges)]
    return {f"{numbers[q].min():.15g} to {numbers[q].max():.15g}": q for q in quarters if q.any()}


def _is_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value))


def _number(value: str) -> float:
    return float(value.replace(",", "."))
