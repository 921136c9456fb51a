"""When an evaluation lets a model state findings, and what that writes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from analyzers.models.card import AucFigure, Card, Counts, Validation
from analyzers.models.store import is_starter, validation_record
from parenchyma.evaluation.summary import Cutoff, EvaluationSummary, Origin
from parenchyma.models import free_name, install
from parenchyma.training.model_folder import (
    ROSTER,
    RosterEntry,
    read_roster,
    roster_entry,
    write_card,
    write_roster,
)

FEWEST_PATIENTS = 50  # per class
AUC_FLOOR = 0.75  # the whole interval lies above it
LEAST_SHARE = 0.5  # of sensitivity and of specificity, at a cut-off that earlier patients chose


@dataclass(frozen=True)
class ValidationOutcome:
    asked: bool
    shortfalls: list[str]  # none if the model meets the bar
    validated: Card | None = None  # as it was written
    is_copy: bool = False


def judge(
    folder: Path, summary: EvaluationSummary, *, validate: bool, attested_unseen: bool = False
) -> ValidationOutcome:
    """Compare the figures with the bar and, only if asked and it is met, make the model validated."""
    if (found := shortfalls(summary, attested_unseen=attested_unseen)) or not validate:
        return ValidationOutcome(validate, found)
    assert summary.cutoff
    card = summary.card.model_copy(update={"validation": _validation(summary)})
    # The record comes first, since a card that claims a validation without one is refused.
    write_roster(validation_record(card), _choosers(summary.cutoff, summary.card))
    if is_starter(folder):
        card = card.model_copy(update={"name": free_name(card.name, "validated")})
        install(folder, card)
    else:
        write_card(folder, card)
    return ValidationOutcome(True, [], card, is_starter(folder))


def shortfalls(summary: EvaluationSummary, *, attested_unseen: bool) -> list[str]:
    patients, low = summary.patients, summary.auc.low
    found = list(_case_shortfalls(summary, attested_unseen))
    if patients.fewest < FEWEST_PATIENTS:
        found.append(
            f"It takes {FEWEST_PATIENTS} scored patients in each class, and there are {patients.present} "
            f"with the finding and {patients.absent} without."
        )
    if low is not None and low <= AUC_FLOOR:
        found.append(
            f"The AUC's interval must lie wholly above {AUC_FLOOR}, "
            f"and it begins at {math.floor(low * 1000) / 1000:.3f}."
        )
    return found or _cutoff_shortfalls(summary)


def _case_shortfalls(summary: EvaluationSummary, attested_unseen: bool) -> Iterator[str]:
    """A validation is of new patients, scored as the node would score them."""
    if summary.lacks_roster and not attested_unseen:
        yield (
            f"No roster shows that these patients are new to the model. Restore its {ROSTER}, "
            "or use --attest-unseen if you know that they are."
        )
    if summary.is_forced:
        yield "--force let in scans that the node declines, and a validation is of those that it scores."
    if summary.ready_maps:
        yield (
            f"The node scores CT pairs, and ready-made response maps are {summary.ready_maps:,} of these "
            "cases. Give their inspiration and expiration."
        )


def _cutoff_shortfalls(summary: EvaluationSummary) -> list[str]:
    """A model can rank patients well while an old cut-off calls them all one way."""
    if summary.cutoff and summary.cutoff.origin is Origin.THIS_COHORT:
        return []
    found = summary.decisions
    if not (
        found and found.sensitivity and found.specificity and found.patients.fewest >= FEWEST_PATIENTS / 2
    ):
        return ["Too many of these patients chose the card's cut-off. Add others, or use --new-cutoff."]
    if min(found.sensitivity.value, found.specificity.value) < LEAST_SHARE:
        return ["The card's cut-off calls most cases of one class wrongly. Choose another with --new-cutoff."]
    return []


def _validation(summary: EvaluationSummary) -> Validation:
    auc, found = summary.auc, summary.decisions
    assert summary.cutoff and found and found.sensitivity and found.specificity and auc.low and auc.high  # noqa: PT018
    figure = AucFigure(
        measured_on="this site's validation patients",
        patients=Counts(positive=summary.patients.present, negative=summary.patients.absent),
        auc=auc.value,
        auc_interval=(auc.low, auc.high),
    )
    return Validation(
        on=date.today(),
        figure=figure,
        cutoff=summary.cutoff.value,
        sensitivity_pct=100 * found.sensitivity.value,
        specificity_pct=100 * found.specificity.value,
        unchecked_pictures=summary.unchecked_pictures,
        attested_unseen=summary.lacks_roster,  # or it would have fallen short
    )


def _choosers(cutoff: Cutoff, earlier: Card) -> tuple[RosterEntry, ...]:
    """Remember who chose the cut-off, so that no later evaluation measures it on them."""
    if cutoff.origin is Origin.VALIDATION:
        return read_roster(validation_record(earlier))
    return (roster_entry(cutoff.choosers),)
