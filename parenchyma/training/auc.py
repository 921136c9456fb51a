"""The AUC, its bootstrap interval and Youden's cut-off, which both training and evaluation report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import roc_auc_score, roc_curve

from analyzers.models.card import AucFigure, Counts
from parenchyma.training.labels import LabelledCase

SEED = 0
RESAMPLES = 2000
MIN_PATIENTS_FOR_INTERVAL = 5  # in each class; a bootstrap of fewer says nothing about the spread

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Integers = NDArray[np.intp]


@dataclass(frozen=True)
class ClassCounts:
    present: int  # with the finding
    absent: int

    @classmethod
    def of(cls, labels: ArrayLike) -> Self:
        present = int(np.count_nonzero(labels))
        return cls(present, np.size(labels) - present)

    @property
    def smaller_class_count(self) -> int:
        return min(self.present, self.absent)

    def for_card(self) -> Counts:
        return Counts(positive=self.present, negative=self.absent)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None  # the 95 % confidence interval, if there are enough patients
    high: float | None = None

    @classmethod
    def from_bootstrap(cls, value: float, resampled: Numbers, patients: int) -> Self:
        if patients < MIN_PATIENTS_FOR_INTERVAL:
            return cls(float(value))
        low, high = np.nanpercentile(resampled, [2.5, 97.5])
        return cls(float(value), float(low), float(high))


@dataclass(frozen=True)
class ScoredCases:
    """Arrays with one element per case. No method depends on the order of the cases."""

    patients: NDArray[np.str_]
    labels: Flags
    scores: Numbers

    @classmethod
    def of(cls, rows: Sequence[LabelledCase], scores: ArrayLike) -> Self:
        patients, labels = [row.patient for row in rows], [row.label for row in rows]
        return cls(np.array(patients, str), np.array(labels, bool), np.array(scores, float))

    def where(self, chosen: Flags) -> "ScoredCases":
        return ScoredCases(self.patients[chosen], self.labels[chosen], self.scores[chosen])

    @property
    def case_counts(self) -> ClassCounts:
        return ClassCounts.of(self.labels)

    @property
    def patient_counts(self) -> ClassCounts:
        return ClassCounts.of(self._by_patient()[1])

    def folds(self, count: int) -> Integers:
        """Assign patients to folds at random, stratified by class, and return each case's fold."""
        patient_of_case, is_positive = self._by_patient()
        random, folds = np.random.default_rng(SEED), np.empty(len(is_positive), np.intp)
        for members in (is_positive, ~is_positive):
            folds[members] = random.permutation(int(members.sum())) % count
        return folds[patient_of_case]

    def resamples(self) -> Iterator[Integers]:
        """Yield, for each bootstrap sample of the patients, how many times each case is in it.

        One patient's cases are correlated, so resampling cases would make the intervals too narrow.
        """
        patient_of_case, is_positive = self._by_patient()
        random, size = np.random.default_rng(SEED), len(is_positive)
        for _ in range(RESAMPLES):
            yield np.bincount(random.integers(size, size=size), minlength=size)[patient_of_case]

    def _by_patient(self) -> tuple[Integers, Flags]:
        """Return each case's patient index, and for each patient whether any of their cases is positive."""
        _, patient_of_case = np.unique(self.patients, return_inverse=True)
        return patient_of_case, np.bincount(patient_of_case, self.labels) > 0


def auc(cases: ScoredCases) -> Estimate | None:
    """Return None if there is only one class."""
    if not cases.case_counts.smaller_class_count:
        return None
    value = roc_auc_score(cases.labels, cases.scores)
    return Estimate.from_bootstrap(value, resampled_aucs(cases), cases.patient_counts.smaller_class_count)


def auc_figure(estimate: Estimate | None, patients: ClassCounts, measured_on: str) -> AucFigure | None:
    """Return an AUC in the form that a card stores, or None if it has no interval."""
    if estimate is None or estimate.low is None or estimate.high is None:
        return None
    counts, interval = patients.for_card(), (estimate.low, estimate.high)
    return AucFigure(measured_on=measured_on, patients=counts, auc=estimate.value, auc_interval=interval)


def resampled_aucs(cases: ScoredCases) -> Numbers:
    """Return each bootstrap sample's AUC, or NaN where it has one class.

    This equals `roc_auc_score` with sample weights, but sorts only once for all the samples.
    """
    _, ranks = np.unique(cases.scores, return_inverse=True)
    wins, pairs = [], []
    for drawn in cases.resamples():
        present, absent = (np.bincount(ranks, drawn * members) for members in (cases.labels, ~cases.labels))
        wins.append(present @ (absent.cumsum() - absent / 2))
        pairs.append(present.sum() * absent.sum())
    return divide_or_nan(np.array(wins), np.array(pairs))


def youden_cutoff(cases: ScoredCases) -> float:
    """Return the cut-off that maximises sensitivity plus specificity, midway between two scores."""
    false_rate, sensitivity, scores = roc_curve(cases.labels, cases.scores, drop_intermediate=False)
    best = 1 + int(np.argmax((sensitivity - false_rate)[1:]))  # the first threshold is infinite
    return float(scores[best : best + 2].mean())


def divide_or_nan(part: Numbers, total: Numbers) -> Numbers:
    return part / np.where(total > 0, total, np.nan)
