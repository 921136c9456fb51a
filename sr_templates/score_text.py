"""The wording of a score, shared by pages, SRs, the terminal and the console.

Only a validated model's score is described as positive or negative.
"""

from analyzers.models.tasks import TASKS
from analyzers.results import Score, Verdict

_RESEARCH_ONLY = "For research only: the model is not validated at this site, and gives no diagnosis."
_FAILED_VALIDATION = "The model failed its latest validation at this site."


def score_title(score: Score) -> str:
    """The word "Research" comes first, so that a viewer's narrow series list cannot cut it off."""
    return score.title if score.verdict else f"Research: {score.title}"


def full_name(score: Score) -> str:
    """Return what the abbreviation in the score's title stands for, or "" if it needs no explaining."""
    return TASKS[score.task].definition if score.task in TASKS else ""


def decimals(score: Score) -> int:
    """Return 2, or up to 4 if the score would otherwise look equal to its cut-off."""
    cutoff = score.verdict.cutoff if score.verdict else None
    return next((n for n in (2, 3, 4) if cutoff is None or round(score.value, n) != round(cutoff, n)), 2)


def format_score(score: Score, value: float) -> str:
    """Format the score's own value or its cut-off. Both get the same number of decimals."""
    return f"{value:.{decimals(score)}f}"


def positive_or_negative(verdict: Verdict) -> str:
    return "Positive" if verdict.is_present else "Negative"


def finding_name(verdict: Verdict) -> str:
    """Return the disease's name for use inside a sentence. An abbreviation keeps its capitals."""
    meaning = verdict.finding.meaning
    return meaning[0].lower() + meaning[1:] if meaning[1:2].islower() else meaning


def score_summary(score: Score) -> str:
    """Return the sentences that a radiologist can paste into a report."""
    value = format_score(score, score.value)
    text = f"{score.title} {value} on a scale of 0 to 1, computed by the model {score.model}."
    if name := full_name(score):
        text += f" {score.title.removesuffix(' score')} stands for {name}."
    if score.has_failed_validation:
        text += f" {_FAILED_VALIDATION}"
    if (verdict := score.verdict) is None:
        return f"{text} {_RESEARCH_ONLY}"
    return (
        f"{text} {positive_or_negative(verdict)} for {finding_name(verdict)} at the cut-off of "
        f"{format_score(score, verdict.cutoff)}, which had a sensitivity of {verdict.sensitivity_pct:.0f} % "
        f"and a specificity of {verdict.specificity_pct:.0f} % at this site."
    )
