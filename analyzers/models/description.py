"""A model's card in words, for the terminal and the console."""

from collections.abc import Iterator

from analyzers.models.card import AucFigure, Card, Counts
from analyzers.models.tasks import TASKS


def describe_card(card: Card) -> Iterator[tuple[str, str]]:
    task, spec = TASKS[card.task], card.input
    title = f"{task.title} ({task.definition})" if task.definition else task.title
    yield "Task", f"{task.name}: {title}, from {task.takes}"
    yield "Evidence", card.evidence
    yield "Network", f"{card.network}, on {spec.kind} at {' × '.join(map(str, spec.shape))}"
    yield "Views", ", ".join(spec.accepted_views)
    yield "Basis", card.basis
    if training := card.training:
        yield "Trained on", f"{_patients(training.patients)}, from {training.started_from}"
        yield "Final model", training.final_model
    for figure in card.figures:
        yield "Card's figure", _auc(figure)
    if found := card.validation:
        yield "Validated", f"{found.on}. {_auc(found.figure)}"
        shares = f"sensitivity {found.sensitivity_pct:.1f} % and specificity {found.specificity_pct:.1f} %"
        yield "Cut-off", f"{found.cutoff:.3f}, with {shares}"
        if found.unchecked_pictures:
            yield "Pictures", f"{found.unchecked_pictures:,} of the validation's cases were unchecked files"
        if found.attested_unseen:
            yield "Attested", "No roster showed that the validation's patients were unseen: this site said so"
    yield "Caveats", " ".join((*card.caveats, *task.caveats))
    yield "Credit", card.credit


def _auc(figure: AucFigure) -> str:
    low, high = figure.auc_interval
    cohort = f"{figure.measured_on}: {_patients(figure.patients)}"
    return f"AUC {figure.auc:.3f} ({low:.3f} to {high:.3f}) on {cohort}"


def _patients(counts: Counts) -> str:
    return f"{counts.positive:,} patients with the finding and {counts.negative:,} without"
