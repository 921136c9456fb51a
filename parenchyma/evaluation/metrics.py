"""Metrics beyond the AUC: performance at a cut-off, calibration, the COPD baseline, and subgroups.

The field names of these classes are the keys of figures.json.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import chain, pairwise

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from parenchyma.training.auc import (
    ClassCounts,
    Estimate,
    Flags,
    Numbers,
    ScoredCases,
    auc,
    divide_or_nan,
    resampled_aucs,
)

MAX_CALIBRATION_BINS = 10
CASES_PER_CALIBRATION_BIN = 10
BASELINE_FEATURES = ("fsad_pct", "emphysema_pct")
BASELINE_FOLDS = 5
MAX_SUBGROUPS = 12
PREVALENCES = (0.01, 0.05, 0.1, 0.25, 0.5)

_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d+)?([eE][-+]?\d\d?)?")


@dataclass(frozen=True)
class CutoffMetrics:
    """Performance at a cut-off. Proportions run from 0 to 1, and are None where the denominator is 0."""

    patients: ClassCounts
    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int
    accuracy: Estimate | None
    sensitivity: Estimate | None
    specificity: Estimate | None
    precision: Estimate | None  # the positive predictive value, shown as PPV
    npv: Estimate | None
    f1: Estimate | None


@dataclass(frozen=True)
class PredictiveValues:
    prevalence: float
    ppv: Estimate | None
    npv: Estimate | None


@dataclass(frozen=True)
class RocCurve:
    false_positive_rate: list[float]
    sensitivity: list[float]


@dataclass(frozen=True)
class CalibrationBin:
    mean_score: float
    share_present: float
    cases: int


@dataclass(frozen=True)
class Baseline:
    """What a COPD network must beat: logistic regression on two percentages that every report gives."""

    auc: Estimate | None
    gain: Estimate  # the model's AUC minus the baseline's
    roc: RocCurve


@dataclass(frozen=True)
class Subgroup:
    name: str
    patients: ClassCounts
    auc: Estimate | None  # None with one class
    decisions: CutoffMetrics | None


def at_cutoff(cases: ScoredCases, cutoff: float) -> CutoffMetrics | None:
    if not len(cases.labels):
        return None
    predicted = cases.scores >= cutoff
    cells = 2 * ~cases.labels + ~predicted
    # Element 0 of each array is the observed count, and the others are the bootstrap samples' counts.
    tp, fn, fp, tn = np.array([np.bincount(cells, drawn, 4) for drawn in chain([None], cases.resamples())]).T
    patients = cases.patient_counts

    def proportion(
        part: Numbers, total: Numbers, patient_count: int, among: Flags | None = None
    ) -> Estimate | None:
        """`among` marks the cases that `total` counts."""
        if not total[0]:
            return None
        values = divide_or_nan(part, total)
        estimate = Estimate.from_bootstrap(values[0], values[1:], patient_count)
        if estimate.low is None or estimate.low != estimate.high:
            return estimate
        # At 0 or 100 % all bootstrap samples agree, so use the exact interval, counting each patient once.
        if among is None or estimate.value not in (0, 1):
            return Estimate(estimate.value)
        bound = 0.025 ** (1 / len(set(cases.patients[among])))
        return Estimate(1.0, bound, 1.0) if estimate.value else Estimate(0.0, 0.0, 1 - bound)

    fewest = patients.smaller_class_count
    return CutoffMetrics(
        patients,
        true_positives=int(tp[0]),
        false_negatives=int(fn[0]),
        false_positives=int(fp[0]),
        true_negatives=int(tn[0]),
        accuracy=proportion(tp + tn, tp + fn + fp + tn, fewest),
        sensitivity=proportion(tp, tp + fn, patients.present, cases.labels),
        specificity=proportion(tn, tn + fp, patients.absent, ~cases.labels),
        precision=proportion(tp, tp + fp, fewest, predicted),
        npv=proportion(tn, tn + fn, fewest, ~predicted),
        f1=proportion(2 * tp, 2 * tp + fp + fn, fewest),
    )


def predictive_values(found: CutoffMetrics | None) -> list[PredictiveValues]:
    """Apply Bayes' rule at several prevalences.

    The intervals join the limits of the sensitivity and the specificity. That is conservative, and unlike a
    bootstrap it still gives an interval where either is 100 %.
    """
    if not (found and found.sensitivity and found.specificity):
        return []
    sensitivity, specificity = (
        np.array(astuple(each), float) for each in (found.sensitivity, found.specificity)
    )

    def share(right: Numbers, wrong: Numbers) -> Estimate | None:
        values = divide_or_nan(right, right + wrong)
        return (
            None if np.isnan(values[0]) else Estimate(*values[: 1 if np.isnan(values).any() else 3].tolist())
        )

    return [
        PredictiveValues(
            prevalence,
            ppv=share(prevalence * sensitivity, (1 - prevalence) * (1 - specificity)),
            npv=share((1 - prevalence) * specificity, prevalence * (1 - sensitivity)),
        )
        for prevalence in PREVALENCES
    ]


def roc(cases: ScoredCases) -> RocCurve:
    false_positive_rate, sensitivity, _ = roc_curve(cases.labels, cases.scores)
    return RocCurve(false_positive_rate.tolist(), sensitivity.tolist())


def calibration(cases: ScoredCases) -> list[CalibrationBin]:
    """Bin the cases by quantiles of the score, so that the bins are about equally full."""
    count = int(np.clip(len(cases.scores) // CASES_PER_CALIBRATION_BIN, 2, MAX_CALIBRATION_BINS))
    indices = np.searchsorted(np.quantile(cases.scores, np.arange(1, count) / count), cases.scores)
    bins = [cases.where(indices == each) for each in np.unique(indices)]
    return [CalibrationBin(float(b.scores.mean()), float(b.labels.mean()), len(b.labels)) for b in bins]


def compare_with_baseline(cases: ScoredCases, measurements: Sequence[Mapping[str, float]]) -> Baseline | None:
    """Return None if a case lacks the measurements, or if a fold would lack a class."""
    patient_count = cases.patient_counts.smaller_class_count
    if patient_count < BASELINE_FOLDS or not all(key in m for m in measurements for key in BASELINE_FEATURES):
        return None
    baseline = baseline_scores(cases, measurements)
    gain = roc_auc_score(cases.labels, cases.scores) - roc_auc_score(baseline.labels, baseline.scores)
    resampled = resampled_aucs(cases) - resampled_aucs(baseline)  # paired, since both use the same seed
    return Baseline(auc(baseline), Estimate.from_bootstrap(gain, resampled, patient_count), roc(baseline))


def baseline_scores(cases: ScoredCases, measurements: Sequence[Mapping[str, float]]) -> ScoredCases:
    """Score each case with a logistic regression that was fitted on other patients."""
    features = np.array([[each[key] for key in BASELINE_FEATURES] for each in measurements])
    # Without class weights, each fold's intercept would follow its prevalence, which lowers a pooled AUC.
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    folds = PredefinedSplit(cases.folds(BASELINE_FOLDS))
    probabilities = cross_val_predict(model, features, cases.labels, cv=folds, method="predict_proba")
    return replace(cases, scores=probabilities[:, 1])


def by_subgroup(
    values: Sequence[str], cases: ScoredCases, cutoff: float | None, independent: Flags
) -> list[Subgroup]:
    """Give metrics for each value of a column. Those at the cut-off use only the `independent` cases."""
    return [
        Subgroup(
            name,
            cases.where(members).patient_counts,
            auc(cases.where(members)),
            None if cutoff is None else at_cutoff(cases.where(members & independent), cutoff),
        )
        for name, members in group_values(values).items()
    ]


def group_values(values: Sequence[str]) -> dict[str, Flags]:
    """Group cases by value, ignoring letter case, or by quartile if there are many distinct numbers."""
    is_mostly_numbers = sum(map(_is_number, values)) > 0.8 * sum(map(bool, values))
    is_continuous = is_mostly_numbers and len(set(values) - {""}) > MAX_SUBGROUPS
    groups = _by_quartile(values) if is_continuous else _by_value(values)
    empty = np.array([not value for value in values])
    for name, members in {"(others)": ~np.any([empty, *groups.values()], axis=0), "(empty)": empty}.items():
        groups[name] = members | groups.get(name, False)
    return {name: members for name, members in groups.items() if members.any()}


def _by_value(values: Sequence[str]) -> dict[str, Flags]:
    keys = np.array([repr(_number(value)) if _is_number(value) else value.casefold() for value in values])
    commonest = [key for key, _ in Counter(sorted(filter(None, keys))).most_common(MAX_SUBGROUPS)]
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
