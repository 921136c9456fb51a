"""A model's card as labelled lines of text, for `parenchyma models show` and the web console."""

from collections.abc import Iterator

from analyzers.models.card import AucFigure, Card, Counts
from analyzers.models.store import failed_validation
from analyzers.models.tasks import TASKS


def describe_card(card: Card) -> Iterator[tuple[str, str]]:
    task, spec = TASKS[card.task], card.input
    title = f"{task.title} ({task.definition})" if task.definition else task.title
    yield "Task", f"{task.name}: {title}, from {task.takes}"
    yield "Evidence", card.evidence
    yield "Validation", failed_validation(card)
    yield "Network", f"{card.network}, on {spec.kind} at {' × '.join(map(str, spec.shape))}"
    yield "Pooling", "Within the lung fields" if spec.within_lung_fields else ""
    yield "Views", ", ".join(spec.accepted_views)
    yield "Basis", card.basis
    if training := card.training:
        yield (
            "Trained on",
            f"{describe_counts(training.patients, card.subjects)}, from {training.started_from}",
        )
        yield "Final model", training.final_model
    for figure in card.figures:
        yield "Card's figure", describe_auc(figure, card.subjects)
    if validation := card.validation:
        yield "Validated", f"{validation.on}. {describe_auc(validation.figure)}"
        sensitivity = f"sensitivity {validation.sensitivity_pct:.1f} %"
        specificity = f"specificity {validation.specificity_pct:.1f} %"
        yield "Cut-off", f"{validation.cutoff:.3f}, with {sensitivity} and {specificity}"
        if validation.unchecked_pictures:
            yield (
                "Pictures",
                f"{validation.unchecked_pictures:,} validation cases were unchecked picture files",
            )
        if validation.attested_unseen:
            yield "Attested", "This site stated that the model was not trained on the validation patients"
    yield "Caveats", " ".join((*card.caveats, *task.caveats))
    yield "Credit", card.credit


def describe_evidence(card: Card) -> str:
    return f"{card.evidence} (failed its latest validation)" if failed_validation(card) else card.evidence


def describe_auc(figure: AucFigure, subjects: str = "patients") -> str:
    low, high = figure.auc_interval
    cohort = f"{figure.measured_on}: {describe_counts(figure.patients, subjects)}"
    return f"AUC {figure.auc:.3f} ({low:.3f} to {high:.3f}) on {cohort}"


def describe_counts(counts: Counts, subjects: str = "patients") -> str:
    return f"{counts.positive:,} {subjects} with the finding and {counts.negative:,} without"
