"""The criteria for validating a model, which lets its reports state a finding, and the record of that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple

from analyzers.models.card import Card, Validation
from analyzers.models.description import describe_auc
from analyzers.models.store import failure_record, is_starter, validation_record
from analyzers.output import write_atomically
from parenchyma.evaluation.summary import Cutoff, CutoffSource, EvaluationSummary
from parenchyma.models import install, unused_name
from parenchyma.training.auc import auc_figure
from parenchyma.training.labels import LabelledCase
from parenchyma.training.model_folder import (
    ROSTER,
    RosterEntry,
    read_roster,
    roster_entry,
    write_card,
    write_roster,
)
from parenchyma.training.splits import validation_obstacle

MIN_PATIENTS_AT_CUTOFF = 25  # in each class, that were not used to choose an earlier cut-off
MIN_AUC = 0.75  # the whole confidence interval must lie above this
MIN_SENSITIVITY_AND_SPECIFICITY = 0.5  # at a cut-off that was chosen on other patients


@dataclass(frozen=True)
class ValidationOutcome:
    requested: bool
    unmet_criteria: list[str]
    validated: Card | None = None  # the card that was written, if the model was validated
    is_copy: bool = False  # the model is a starter, so a validated copy was installed


class _Unmet(NamedTuple):
    problem: str
    fix: str = ""  # for the researcher, and so left off the model's pages


def check_validation(
    folder: Path,
    summary: EvaluationSummary,
    scored: Sequence[LabelledCase],
    *,
    validate: bool,
    attested_unseen: bool,
) -> ValidationOutcome:
    """Check the criteria. If `validate` is set, record the validation or its failure."""
    unmet = [*_unmet_criteria(summary, scored, attested_unseen)] or [*_unmet_cutoff_criteria(summary)]
    if unmet and validate:
        write_atomically(failure_record(summary.card), _describe_failure(summary, unmet).encode())
    if unmet or not validate:
        return ValidationOutcome(validate, [" ".join(each).strip() for each in unmet])
    assert summary.cutoff
    card = summary.card.model_copy(update={"validation": _make_validation(summary)})
    # Write the record first, because the node refuses a card whose validation has no record.
    write_roster(validation_record(card), _tuning_roster(summary.cutoff, summary.card))
    if is_starter(folder):
        card = card.model_copy(update={"name": unused_name(card.name, "validated")})
        install(folder, card)
    else:
        write_card(folder, card)
    failure_record(card).unlink(missing_ok=True)
    return ValidationOutcome(True, [], card, is_starter(folder))


def _unmet_criteria(
    summary: EvaluationSummary, scored: Sequence[LabelledCase], attested_unseen: bool
) -> Iterator[_Unmet]:
    """Validation needs a high AUC on enough new patients, scored as the node would score them."""
    if summary.lacks_roster and not attested_unseen:
        yield _Unmet(
            "No roster shows that these patients are new to the model.",
            f"Restore its {ROSTER}, or use --attest-unseen if you know that they are.",
        )
    if summary.is_forced:
        yield _Unmet("Validation does not allow --force, which scores scans that the node would decline.")
    if obstacle := validation_obstacle(scored, summary.card.input):
        yield _Unmet(obstacle)
    if (low := summary.auc.low) is not None and low <= MIN_AUC:
        yield _Unmet(
            f"The AUC's confidence interval must lie wholly above {MIN_AUC}, and it begins at {low:.3f}."
        )


def _unmet_cutoff_criteria(summary: EvaluationSummary) -> Iterator[_Unmet]:
    """A model can have a high AUC while an old cut-off puts nearly all patients in one class."""
    if summary.cutoff and summary.cutoff.source is CutoffSource.THIS_COHORT:
        return  # it has just been fitted to these scores, so it cannot be out of date
    found = summary.decisions
    if not (
        found
        and found.sensitivity
        and found.specificity
        and found.patients.smaller_class_count >= MIN_PATIENTS_AT_CUTOFF
    ):
        yield _Unmet(
            "Too many of these patients were used to choose the cut-off.", "Add others, or use --new-cutoff."
        )
    elif min(found.sensitivity.value, found.specificity.value) < MIN_SENSITIVITY_AND_SPECIFICITY:
        yield _Unmet(
            "The card's cut-off misclassifies most cases of one class.", "Choose another with --new-cutoff."
        )


def _describe_failure(summary: EvaluationSummary, unmet: Sequence[_Unmet]) -> str:
    figure = auc_figure(summary.auc, summary.patients, "this site's cases")
    measured = f", with {describe_auc(figure)}" if figure else ""
    problems = " ".join(each.problem for each in unmet)
    return f"This model failed validation at this site on {date.today()}{measured}. {problems}"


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
