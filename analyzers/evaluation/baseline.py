"""The baseline that a COPD network must beat: a logistic model on two percentages that every report has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from analyzers.evaluation.cohort import Cohort
from analyzers.evaluation.figures import Estimate, Roc, auc, auc_gain, roc

MEASURES = ("fsad_pct", "emphysema_pct")
FOLDS = 5


@dataclass(frozen=True)
class Baseline:
    auc: Estimate | None
    gain: Estimate  # the model's AUC minus the baseline's
    roc: Roc


def compare_with_baseline(cohort: Cohort, measurements: Sequence[Mapping[str, float]]) -> Baseline | None:
    """Return None where the cases lack the measures, or a fold would lack a class."""
    if cohort.patient_counts.fewest < FOLDS or not all(key in m for m in measurements for key in MEASURES):
        return None
    rival = baseline_scores(cohort, measurements)
    return Baseline(auc(rival), auc_gain(cohort, rival), roc(rival))


def baseline_scores(cohort: Cohort, measurements: Sequence[Mapping[str, float]]) -> Cohort:
    """Score each case with a model fitted on other patients."""
    features = np.array([[each[key] for key in MEASURES] for each in measurements])
    # Unweighted, each fold's intercept would follow its prevalence, and that lowers a pooled AUC.
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    folds = PredefinedSplit(cohort.folds(FOLDS))
    probabilities = cross_val_predict(model, features, cohort.labels, cv=folds, method="predict_proba")
    return replace(cohort, scores=probabilities[:, 1])
