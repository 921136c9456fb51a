"""Scored cases as arrays, and the ways to divide them without dividing a patient."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SEED = 0
RESAMPLES = 2000

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Integers = NDArray[np.intp]


@dataclass(frozen=True)
class Counts:
    present: int
    absent: int

    @property
    def fewest(self) -> int:
        return min(self.present, self.absent)


@dataclass(frozen=True)
class Cohort:
    """One element a case. Nothing here depends on the order of the cases."""

    patients: NDArray[np.str_]
    labels: Flags
    scores: Numbers

    def where(self, chosen: Flags) -> "Cohort":
        return Cohort(self.patients[chosen], self.labels[chosen], self.scores[chosen])

    @property
    def case_counts(self) -> Counts:
        return Counts(int(self.labels.sum()), int((~self.labels).sum()))

    @property
    def patient_counts(self) -> Counts:
        """A patient counts once: as having the finding if any of their cases does."""
        _, affected = self._by_patient()
        return Counts(int(affected.sum()), int((~affected).sum()))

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
