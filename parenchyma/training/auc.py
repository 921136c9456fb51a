"""Scored cases as arrays, and the ways to divide them without dividing a patient."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from analyzers.models.card import AucFigure, Counts

SEED = 0
RESAMPLES = 2000

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Integers = NDArray[np.intp]


@dataclass(frozen=True)
class ClassCounts:
    present: int
    absent: int

    @property
    def fewest(self) -> int:
        return min(self.present, self.absent)


@dataclass(frozen=True)
class ScoredCases:
    """One element a case. Nothing here depends on the order of the cases."""

    patients: NDArray[np.str_]
    labels: Flags
    scores: Numbers

    def where(self, chosen: Flags) -> "ScoredCases":
        return ScoredCases(self.patients[chosen], self.labels[chosen], self.scores[chosen])

    @property
    def case_counts(self) -> ClassCounts:
        return ClassCounts(int(self.labels.sum()), int((~self.labels).sum()))

    @property
    def patient_counts(self) -> ClassCounts:
        """A patient counts once: as having the finding if any of their cases does."""
        _, affected = self._by_patient()
        return ClassCounts(int(affected.sum()), int((~affected).sum()))

    def folds(self, count: int) -> Integers:
        """Deal each class's patients into folds, at random, and return each case's fold."""
        patient_of_case, affected = self._by_patient()
        random, folds = np.random.default_rng(SEED), np.empty(len(affected), np.intp)
        for members in (affected, ~affected):
            folds[members] = random.permutation(int(members.sum())) % count
        return folds[patient_of_case]

    def resamples(self) -> Iterator[Integers]:
        """Draw patients with replacement, and yield how often each case was drawn.

        A patient's cases are alike, so drawing cases would make the intervals too narrow.
        """
        patient_of_case, affected = self._by_patient()
        random, size = np.random.default_rng(SEED), len(affected)
        for _ in range(RESAMPLES):
            yield np.bincount(random.integers(size, size=size), minlength=size)[patient_of_case]

    def _by_patient(self) -> tuple[Integers, Flags]:
        _, patient_of_case = np.unique(self.patients, return_inverse=True)
        return patient_of_case, np.bincount(patient_of_case, self.labels) > 0


# MERGED: The figures of a scored cohort. Values come from scikit-learn, and intervals from resampling patients.  # noqa: E501


FEWEST_FOR_INTERVAL = 5  # patients per class; resampling fewer shows nothing of the spread
MOST_CALIBRATION_BINS = 10
CASES_PER_CALIBRATION_BIN = 10


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None  # the 95 % percentile interval
    high: float | None = None


@dataclass(frozen=True)
class Decisions:
    """What calling each case by a cut-off gives. Shares are from 0 to 1, and None where they are 0 of 0."""

    patients: ClassCounts
    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int
    accuracy: Estimate | None
    sensitivity: Estimate | None
    specificity: Estimate | None
    precision: Estimate | None
    f1: Estimate | None


@dataclass(frozen=True)
class Roc:
    false_positive_rate: list[float]
    sensitivity: list[float]


@dataclass(frozen=True)
class CalibrationBin:
    mean_score: float
    share_present: float
    cases: int


def auc(cohort: ScoredCases) -> Estimate | None:
    if not cohort.case_counts.fewest:
        return None
    value = metrics.roc_auc_score(cohort.labels, cohort.scores)
    return _estimate(value, resampled_aucs(cohort), cohort.patient_counts.fewest)


def auc_gain(cohort: ScoredCases, rival: ScoredCases) -> Estimate:
    """Return the lead over a rival's scores of the same cases. Both see the same resamples."""
    ours, theirs = (metrics.roc_auc_score(each.labels, each.scores) for each in (cohort, rival))
    gains = resampled_aucs(cohort) - resampled_aucs(rival)
    return _estimate(ours - theirs, gains, cohort.patient_counts.fewest)


def resampled_aucs(cohort: ScoredCases) -> Numbers:
    """Return each resample's AUC, or NaN where it has one class.

    This is `roc_auc_score` with sample weights, but sorts once for all the resamples.
    """
    _, ranks = np.unique(cohort.scores, return_inverse=True)
    wins, pairs = [], []
    for drawn in cohort.resamples():
        present, absent = (np.bincount(ranks, drawn * members) for members in (cohort.labels, ~cohort.labels))
        wins.append(present @ (absent.cumsum() - absent / 2))
        pairs.append(present.sum() * absent.sum())
    return _ratio(np.array(wins), np.array(pairs))


def decisions(cohort: ScoredCases, cutoff: float) -> Decisions | None:
    if not len(cohort.labels):
        return None
    called = cohort.scores >= cutoff
    whole = metrics.confusion_matrix(cohort.labels, called, labels=[True, False]).ravel()
    cells = 2 * ~cohort.labels + ~called
    tp, fn, fp, tn = np.array([whole, *(np.bincount(cells, drawn, 4) for drawn in cohort.resamples())]).T
    patients = cohort.patient_counts

    def share(part: Numbers, total: Numbers, fewest: int = patients.fewest) -> Estimate | None:
        shares = _ratio(part, total)
        found = _estimate(shares[0], shares[1:], fewest) if total[0] else None
        # Where no case or every case counts, all resamples agree, and that is no sign of certainty.
        return Estimate(found.value) if found and found.low == found.high else found

    return Decisions(
        patients,
        true_positives=int(tp[0]),
        false_negatives=int(fn[0]),
        false_positives=int(fp[0]),
        true_negatives=int(tn[0]),
        accuracy=share(tp + tn, tp + fn + fp + tn),
        sensitivity=_bounded(share(tp, tp + fn, patients.present), patients.present),
        specificity=_bounded(share(tn, tn + fp, patients.absent), patients.absent),
        precision=share(tp, tp + fp),
        f1=share(2 * tp, 2 * tp + fp + fn),
    )


def youden_cutoff(cohort: ScoredCases) -> float:
    """Return the cut-off with the greatest sensitivity plus specificity, midway between two scores."""
    false_rate, sensitivity, scores = metrics.roc_curve(cohort.labels, cohort.scores, drop_intermediate=False)
    best = 1 + int(np.argmax((sensitivity - false_rate)[1:]))  # the first threshold is infinite
    return float(scores[best : best + 2].mean())


def roc(cohort: ScoredCases) -> Roc:
    false_rate, sensitivity, _ = metrics.roc_curve(cohort.labels, cohort.scores)
    return Roc(false_rate.tolist(), sensitivity.tolist())


def calibration(cohort: ScoredCases) -> list[CalibrationBin]:
    """Group the cases by quantiles of the score, so that no point rests on a case or two."""
    count = int(np.clip(len(cohort.scores) // CASES_PER_CALIBRATION_BIN, 2, MOST_CALIBRATION_BINS))
    bins = np.searchsorted(np.quantile(cohort.scores, np.arange(1, count) / count), cohort.scores)
    groups = [cohort.where(bins == each) for each in np.unique(bins)]
    return [CalibrationBin(float(g.scores.mean()), float(g.labels.mean()), len(g.labels)) for g in groups]


def brier_score(cohort: ScoredCases) -> float:
    return float(metrics.brier_score_loss(cohort.labels, cohort.scores))


def _estimate(value: float, resampled: Numbers, fewest_patients: int) -> Estimate:
    if fewest_patients < FEWEST_FOR_INTERVAL:
        return Estimate(float(value))
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return Estimate(float(value), float(low), float(high))


def _bounded(share: Estimate | None, patients: int) -> Estimate | None:
    """Give a share of 0 or 1 its exact binomial interval, counting each patient once."""
    if share is None or share.value not in (0, 1) or patients < FEWEST_FOR_INTERVAL:
        return share
    bound = 0.025 ** (1 / patients)
    return Estimate(1.0, bound, 1.0) if share.value else Estimate(0.0, 0.0, 1 - bound)


def _ratio(part: Numbers, total: Numbers) -> Numbers:
    return part / np.where(total > 0, total, np.nan)


def auc_figure(cohort: ScoredCases, measured_on: str) -> AucFigure | None:
    """Return the AUC, unless there are too few patients for an interval."""
    found, patients = auc(cohort), cohort.patient_counts
    if found is None or found.low is None or found.high is None:
        return None
    counts = Counts(positive=patients.present, negative=patients.absent)
    return AucFigure(
        measured_on=measured_on, patients=counts, auc=found.value, auc_interval=(found.low, found.high)
    )
