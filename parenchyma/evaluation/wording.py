"""An evaluation in words and tables, the same for the report and the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from parenchyma.evaluation.metrics import FOLDS, Baseline, Group
from parenchyma.evaluation.summary import Cutoff, EvaluationSummary, Origin
from parenchyma.evaluation.validation import ValidationOutcome
from parenchyma.training.auc import FEWEST_FOR_INTERVAL, RESAMPLES, ClassCounts, Decisions, Estimate

MOST_REASONS = 8
MISSING = "–"

_CLASSES = ("With the finding", "Without")
_CHOSEN_BY = {
    Origin.VALIDATION: "The cut-off is the one in service.",
    Origin.TRAINING: "The cut-off is Youden's, on the training patients' out-of-fold scores.",
    Origin.THIS_COHORT: "The cut-off is Youden's, on a third of these patients.",
}


@dataclass(frozen=True)
class Cell:
    value: str
    interval: str = ""


@dataclass(frozen=True)
class ReportTable:
    title: str
    columns: tuple[str, ...]  # after the one that names the rows
    rows: list[tuple[str, list[Cell]]]
    note: str

    def has_intervals(self, column: int) -> bool:
        return any(cells[column].interval for _, cells in self.rows)


def tables(summary: EvaluationSummary) -> Iterator[ReportTable]:
    yield _cohort_table(summary)
    yield _auc_table(summary.auc, summary.baseline)
    if summary.cutoff and summary.decisions:
        yield _decision_table(summary.cutoff, summary.decisions)
        yield _confusion_table(summary.decisions)
    for column, groups in summary.groups.items():
        yield _group_table(column, groups, summary.cutoff)
    if summary.refusals:
        yield _refusal_table(summary)


def cautions(summary: EvaluationSummary) -> Iterator[str]:
    if summary.lacks_roster:
        yield (
            "This model, or one that it was transferred from, came without a roster, "
            "so only you can tell that it never saw these patients."
        )
    if summary.unchecked_pictures:
        yield unchecked(summary.unchecked_pictures)
    if summary.patients.fewest < FEWEST_FOR_INTERVAL:
        yield f"An interval takes {FEWEST_FOR_INTERVAL} patients in each class."
    elif summary.auc.low == summary.auc.high:
        yield "The interval has no width because every resample gives the same AUC. Other patients may not."
    if not summary.decisions:
        yield "Too few patients are left to measure a cut-off that others chose."
    if summary.card.task == "copd" and not summary.baseline:
        yield f"The baseline takes {FOLDS} patients in each class."


def unchecked(pictures: int) -> str:
    return (
        f"Unchecked picture files were {pictures:,} of the scored cases. "
        "The node takes only DICOM, and checks its view, body part and age."
    )


def verdict(summary: EvaluationSummary, outcome: ValidationOutcome) -> tuple[str, str]:
    """Return what became of the model: a heading, and the reasons."""
    why, stays = " ".join(outcome.shortfalls), f"The model stays {summary.card.evidence}."
    if outcome.validated and outcome.is_copy:
        return (
            "Validated",
            f"A starter is never changed, so a validated copy is installed as {outcome.validated.name}.",
        )
    if outcome.validated:
        return (
            "Validated",
            "Its reports now state the finding, with this cut-off, sensitivity and specificity.",
        )
    if outcome.shortfalls:
        return "Validation failed" if outcome.asked else "Below the bar for validation", f"{why} {stays}"
    return (
        "Meets the bar for validation",
        f"Nothing was changed: --validate puts these figures on the card. {stays}",
    )


def estimate_cell(estimate: Estimate | None, style: str = ".3f") -> Cell:
    if estimate is None:
        return Cell(MISSING)
    interval = "" if estimate.low is None else f"{estimate.low:{style}} to {estimate.high:{style}}"
    return Cell(f"{estimate.value:{style}}".replace("-", "−"), interval.replace("-", "−"))


def share_cell(estimate: Estimate | None) -> Cell:
    cell = estimate_cell(estimate, ".1%")
    return Cell(cell.value.replace("%", " %"), cell.interval.replace("%", ""))


def _count_cells(counts: ClassCounts) -> list[Cell]:
    return [Cell(f"{counts.present:,}"), Cell(f"{counts.absent:,}")]


def _cohort_table(summary: EvaluationSummary) -> ReportTable:
    rows = [
        ("Patients scored", _count_cells(summary.patients)),
        ("Cases scored", _count_cells(summary.cases)),
        ("Cases declined", _count_cells(summary.declined_cases)),
    ]
    return ReportTable(
        "Cohort", _CLASSES, rows, "A patient has the finding if any of their scored cases does."
    )


def _auc_table(auc: Estimate, baseline: Baseline | None) -> ReportTable:
    rows = [("This model", [estimate_cell(auc)])]
    note = f"Intervals are 95 %, from {RESAMPLES:,} resamples of the patients."
    if baseline:
        rows += [
            ("Baseline", [estimate_cell(baseline.auc)]),
            ("Difference", [estimate_cell(baseline.gain, "+.3f")]),
        ]
        note += (
            f" The baseline is a logistic model on fSAD and emphysema percent, in {FOLDS} folds by patient. "
            f"The model {_against(baseline.gain)} it."
        )
    return ReportTable("Discrimination", ("AUC",), rows, note)


def _against(gain: Estimate) -> str:
    if gain.low is not None and gain.low > 0:
        return "beats"
    return "is worse than" if gain.high is not None and gain.high < 0 else "is not shown to beat"


def _decision_table(cutoff: Cutoff, found: Decisions) -> ReportTable:
    shares = {
        "Accuracy": found.accuracy,
        "Sensitivity": found.sensitivity,
        "Specificity": found.specificity,
        "Precision": found.precision,
        "F1": found.f1,
    }
    note = (
        f"{_CHOSEN_BY[cutoff.origin]} These figures are of the {found.patients.present:,} patients with the "
        f"finding and {found.patients.absent:,} without who had no part in choosing it."
    )
    rows = [(name, [share_cell(share)]) for name, share in shares.items()]
    return ReportTable(f"At the cut-off of {cutoff.value:.3f}", ("Of cases",), rows, note)


def _confusion_table(found: Decisions) -> ReportTable:
    rows = [
        ("At or above", _count_cells(ClassCounts(found.true_positives, found.false_positives))),
        ("Below", _count_cells(ClassCounts(found.false_negatives, found.true_negatives))),
    ]
    note = "Accuracy, precision and F1 hold only where the finding is as common as it is here."
    return ReportTable("Cases against the cut-off", _CLASSES, rows, note)


def _group_table(column: str, groups: list[Group], cutoff: Cutoff | None) -> ReportTable:
    def cells(group: Group) -> list[Cell]:
        found = group.decisions
        shares = (found.sensitivity, found.specificity) if found else (None, None)
        return [*_count_cells(group.patients), estimate_cell(group.auc), *map(share_cell, shares)]

    note = "The counts are of patients with and without the finding."
    if cutoff and cutoff.choosers:
        note += " Sensitivity and specificity leave out those who chose the cut-off."
    columns = ("With", "Without", "AUC", "Sensitivity", "Specificity")
    return ReportTable(f"By {column}", columns, [(group.name, cells(group)) for group in groups], note)


def _refusal_table(summary: EvaluationSummary) -> ReportTable:
    rows = [(each.reason, _count_cells(each.cases)) for each in summary.refusals[:MOST_REASONS]]
    if rest := [each.cases for each in summary.refusals[MOST_REASONS:]]:
        others = ClassCounts(sum(each.present for each in rest), sum(each.absent for each in rest))
        rows.append(("Other reasons", _count_cells(others)))
    note = "Declined cases are in no figure. If one class loses more of them, the figures are biased."
    return ReportTable("Declined cases", _CLASSES, rows, note)
