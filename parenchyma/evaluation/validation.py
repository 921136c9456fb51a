"""The criteria for validating a model, which lets its reports state a finding, and the record of that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from analyzers.models.card import Card, Validation
from analyzers.models.store import is_starter, validation_record
from parenchyma.evaluation.summary import Cutoff, CutoffSource, EvaluationSummary
from parenchyma.models import install, unused_name
from parenchyma.training.auc import auc_figure
from parenchyma.training.model_folder import (
    ROSTER,
    RosterEntry,
    read_roster,
    roster_entry,
    write_card,
    write_roster,
)

MIN_PATIENTS = 50  # in each class
MIN_PATIENTS_AT_CUTOFF = 25  # in each class, that were not used to choose an earlier cut-off
MIN_AUC = 0.75  # the whole confidence interval must lie above this
MIN_SENSITIVITY_AND_SPECIFICITY = 0.5  # at a cut-off that was chosen on other patients


@dataclass(frozen=True)
class ValidationOutcome:
    requested: bool
    unmet_criteria: list[str]
    validated: Card | None = None  # the card that was written, if the model was validated
    is_copy: bool = False  # the model is a starter, so a validated copy was installed


def check_validation(
    folder: Path, summary: EvaluationSummary, *, validate: bool, attested_unseen: bool
) -> ValidationOutcome:
    """Check the criteria. If `validate` is set and all are met, record the validation on the model's card."""
    unmet = [*_unmet_case_criteria(summary, attested_unseen), *_unmet_auc_criteria(summary)]
    if (unmet := unmet or _unmet_cutoff_criteria(summary)) or not validate:
        return ValidationOutcome(validate, unmet)
    assert summary.cutoff
    card = summary.card.model_copy(update={"validation": _make_validation(summary)})
    # Write the record first, because the node refuses a card whose validation has no record.
    write_roster(validation_record(card), _tuning_roster(summary.cutoff, summary.card))
    if is_starter(folder):
        card = card.model_copy(update={"name": unused_name(card.name, "validated")})
        install(folder, card)
    else:
        write_card(folder, card)
    return ValidationOutcome(True, [], card, is_starter(folder))


def _unmet_case_criteria(summary: EvaluationSummary, attested_unseen: bool) -> Iterator[str]:
    """Validation needs enough new patients, scored as the node would score them."""
    if summary.lacks_roster and not attested_unseen:
        yield (
            f"No roster shows that these patients are new to the model. Restore its {ROSTER}, "
            "or use --attest-unseen if you know that they are."
        )
    if summary.is_forced:
        yield "Validation does not allow --force, which scores scans that the node would decline."
    if summary.precomputed_map_count:
        yield (
            "The node scores CT pairs, but the cases include precomputed response maps "
            f"({summary.precomputed_map_count:,}). Give their inspiration and expiration instead."
        )
    if (patients := summary.patients).smaller_class_count < MIN_PATIENTS:
        yield (
            f"Validation needs {MIN_PATIENTS} scored patients in each class, and there are "
            f"{patients.present} with the finding and {patients.absent} without."
        )


def _unmet_auc_criteria(summary: EvaluationSummary) -> Iterator[str]:
    if (low := summary.auc.low) is not None and low <= MIN_AUC:
        shown = math.floor(low * 1000) / 1000
        yield f"The AUC's confidence interval must lie wholly above {MIN_AUC}, and it begins at {shown:.3f}."


def _unmet_cutoff_criteria(summary: EvaluationSummary) -> list[str]:
    """A model can have a high AUC while an old cut-off puts nearly all patients in one class."""
    if summary.cutoff and summary.cutoff.source is CutoffSource.THIS_COHORT:
        return []  # it has just been fitted to these scores, so it cannot be out of date
    found = summary.decisions
    if not (
        found
        and found.sensitivity
        and found.specificity
        and found.patients.smaller_class_count >= MIN_PATIENTS_AT_CUTOFF
    ):
        return [
            "Too many of these patients were used to choose the cut-off. Add others, or use --new-cutoff."
        ]
    if min(found.sensitivity.value, found.specificity.value) < MIN_SENSITIVITY_AND_SPECIFICITY:
        return ["The card's cut-off misclassifies most cases of one class. Choose another with --new-cutoff."]
    return []


def _make_validation(summary: EvaluationSummary) -> Validation:
    figure = auc_figure(summary.auc, summary.patients, "this site's validation patients")
    at_cutoff = summary.decisions
    assert figure and summary.cutoff and at_cutoff and at_cutoff.sensitivity and at_cutoff.specificity  # noqa: PT018
    return Validation(
        on=date.today(),
        figure=figure,
        cutoff=summary.cutoff.value,
        sensitivity_pct=100 * at_cutoff.sensitivity.value,
        specificity_pct=100 * at_cutoff.specificity.value,
        unchecked_pictures=summary.unchecked_pictures,
        attested_unseen=summary.lacks_roster,  # without a roster, only --attest-unseen meets the criteria
    )


def _tuning_roster(cutoff: Cutoff, previous_card: Card) -> tuple[RosterEntry, ...]:
    """List the patients used to choose the cut-off, so that no later evaluation measures it on them."""
    if cutoff.source is CutoffSource.VALIDATION:
        return read_roster(validation_record(previous_card))
    return (roster_entry(cutoff.tuning_cases),)
