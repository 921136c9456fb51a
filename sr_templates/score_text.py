"""What may be said of a score, wherever it is shown. Only a validated one gets a finding."""

from analyzers.models.tasks import TASKS
from analyzers.results import Score, Verdict

RESEARCH_NOTICE = "For research only: the model is not validated at this site, and gives no diagnosis."


def marked_title(score: Score) -> str:
    """The mark comes first, where no viewer's short column cuts it off."""
    return score.title if score.verdict else f"Research: {score.title}"


def definition(score: Score) -> str:
    """Return what the title's abbreviation stands for, if it needs spelling out."""
    return TASKS[score.task].definition if score.task in TASKS else ""


def defined(text: str, score: Score) -> str:
    """Follow a text that names the score with its definition."""
    return f"{text} ({definition(score)})" if definition(score) else text


def decimals(score: Score) -> int:
    """Two, or as many as show on which side of its cut-off a score lies."""
    cutoff = score.verdict.cutoff if score.verdict else None
    return next((n for n in (2, 3, 4) if cutoff is None or round(score.value, n) != round(cutoff, n)), 2)


def format_score(score: Score, value: float) -> str:
    return f"{value:.{decimals(score)}f}"


def outcome(verdict: Verdict) -> str:
    return "Positive" if verdict.is_present else "Negative"


def finding(verdict: Verdict) -> str:
    """As it reads inside a sentence. An abbreviation keeps its capitals."""
    meaning = verdict.finding.meaning
    return meaning[0].lower() + meaning[1:] if meaning[1:2].islower() else meaning


def score_summary(score: Score) -> str:
    figure = (
        f"{score.title} {format_score(score, score.value)} on a scale of 0 to 1, by the model {score.model}."
    )
    if meaning := definition(score):
        figure += f" {score.title.removesuffix(' score')} stands for {meaning}."
    if (verdict := score.verdict) is None:
        return f"{figure} {RESEARCH_NOTICE}"
    return (
        f"{figure} {outcome(verdict)} for {finding(verdict)} at the cut-off of "
        f"{format_score(score, verdict.cutoff)}, which had a sensitivity of {verdict.sensitivity_pct:.0f} % "
        f"and a specificity of {verdict.specificity_pct:.0f} % at this site."
    )
