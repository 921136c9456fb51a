"""An evaluation as one HTML page that needs no other file, and as JSON."""

import json
from dataclasses import asdict, replace
from datetime import date

from jinja2 import Environment, PackageLoader, StrictUndefined

from analyzers.models.tasks import TASKS
from analyzers.product import VERSION
from parenchyma.evaluation import wording
from parenchyma.evaluation.summary import EvaluationSummary
from parenchyma.evaluation.validation import ValidationOutcome


def as_html(summary: EvaluationSummary, outcome: ValidationOutcome) -> str:
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    card = outcome.validated or summary.card
    return pages.get_template("report.html").render(
        summary=summary,
        outcome=outcome,
        card=card,
        task=TASKS[card.task],
        wording=wording,
        today=date.today(),
        version=VERSION,
    )


def as_json(summary: EvaluationSummary, outcome: ValidationOutcome) -> str:
    card, cutoff = outcome.validated or summary.card, summary.cutoff
    model = {"model": card.name, "task": card.task, "checksum": card.checksum, "evidence": card.evidence}
    figures = asdict(replace(summary, cutoff=None))
    del figures["card"]
    figures["cutoff"] = cutoff and {"value": cutoff.value, "chosen_by": cutoff.origin}
    validation = {
        "asked": outcome.asked,
        "meets_bar": not outcome.shortfalls,
        "shortfalls": outcome.shortfalls,
    }
    return json.dumps({**model, "validation": validation, **figures}, indent=2, allow_nan=False) + "\n"
