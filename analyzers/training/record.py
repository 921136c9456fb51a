"""The card of a newly trained model, from its out-of-fold predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from analyzers.evaluation.cohort import Cohort, Numbers
from analyzers.evaluation.figures import auc, youden_cutoff
from analyzers.models.card import Card, Counts, Figure, Training
from analyzers.training.division import Division
from analyzers.training.labels import Row
from analyzers.training.recipe import Recipe
from analyzers.training.splits import case_counts, patient_counts
from analyzers.training.start import Start

_FINAL_MODELS = {
    "refit": "Trained once more from the start, on the patients of all {folds} folds.",
    "average": "The mean of the weights of the {folds} folds' models.",
}


@dataclass(frozen=True)
class OutOfFold:
    """Each training case's logit, from the fold's model that never saw its patient."""

    rows: Sequence[Row]
    logits: Numbers
    calibrate: bool

    @cached_property
    def calibration(self) -> tuple[float, float]:
        """Platt's scaling, as if both classes were equally common. It never turns the ranking round."""
        if self.calibrate:
            standard = self.logits[:, None] / (spread := self.logits.std() or 1)
            line = LogisticRegression(class_weight="balanced").fit(standard, [row.label for row in self.rows])
            if line.coef_.item() > 0:
                return float(line.coef_.item() / spread), line.intercept_.item()
        return 1, 0

    @cached_property
    def cohort(self) -> Cohort:
        slope, offset = self.calibration
        patients, labels = [row.patient for row in self.rows], [row.label for row in self.rows]
        return Cohort(np.array(patients), np.array(labels), expit(slope * self.logits + offset))


def figure_of(cohort: Cohort, measured_on: str) -> Figure | None:
    """Return the AUC, unless there are too few patients for an interval."""
    found, patients = auc(cohort), cohort.patient_counts
    if found is None or found.low is None or found.high is None:
        return None
    counts = Counts(positive=patients.present, negative=patients.absent)
    return Figure(
        measured_on=measured_on, patients=counts, auc=found.value, auc_interval=(found.low, found.high)
    )


def new_card(
    name: str, recipe: Recipe, start: Start, division: Division, found: OutOfFold, seen: int
) -> Card:
    """`seen` is the number of training patients whom the starting model had trained on."""
    optimism = f", too good because the starting model had seen {seen} of them" if seen else ""
    figure = figure_of(found.cohort, f"the training patients, out of fold{optimism}")
    training = _training(recipe, start, division)
    return Card(
        name=name,
        task=recipe.task,
        input=recipe.input,
        basis=recipe.basis or _basis(training),
        caveats=recipe.caveats,
        credit=f"{recipe.credit} {start.credit}".strip(),
        calibration=found.calibration,
        cutoff=youden_cutoff(found.cohort),
        training=training,
        figures=(figure,) if figure else (),
    )


def _training(recipe: Recipe, start: Start, division: Division) -> Training:
    # `only` can name patients or accession numbers, so the card gives just its columns.
    settings = recipe.model_dump(mode="json", exclude={"task", "input", "basis", "caveats", "credit"})
    return Training(
        patients=patient_counts(division.training_rows),
        cases=case_counts(division.training_rows),
        declined_cases=case_counts([case.row for case in division.declined]),
        test_patients=patient_counts(division.test),
        started_from=start.description,
        final_model=_FINAL_MODELS[recipe.final_model].format(folds=recipe.folds),
        recipe=settings | {"only": list(recipe.only)},
    )


def _basis(training: Training) -> str:
    return (
        f"Trained on {training.patients.positive} patients with the finding and "
        f"{training.patients.negative} without, starting from {training.started_from}."
    )
