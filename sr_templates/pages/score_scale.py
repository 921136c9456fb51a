"""A score in large figures and on its scale, with what its evidence allows to be said beside it."""

from analyzers.results import Score, Verdict
from sr_templates import score_words
from sr_templates.pages.canvas import (
    AMBER,
    BACKGROUND,
    BLUE,
    BODY,
    BRIGHT,
    CAPTION,
    KEY_LABEL,
    KEY_NUMBER,
    MUTED,
    RULE,
    STRONG,
    Canvas,
    Column,
)
from sr_templates.pages.typography import Colour, Style

_TRACK_HEIGHT = 14
_ROW = 36
_MEANING = "Higher is more like the model’s training cases with the disease. It is not this patient’s risk."


def draw_score(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    badge = ("VALIDATED AT THIS SITE", BLUE) if score.verdict else ("RESEARCH ONLY", AMBER)
    y = canvas.paragraph(column, _draw_badge(canvas, column, y, *badge) + 20, score.title, KEY_LABEL)
    if definition := score_words.definition(score):
        y = canvas.paragraph(column, y, f"({definition})", CAPTION) + 4
    y = canvas.text(column.left - 3, y - 16, score_words.printed(score, score.value), KEY_NUMBER)
    y = _draw_scale(canvas, column, y, score) + 20
    if score.verdict:
        y = _draw_verdict(canvas, column, y, score, score.verdict) + 16
    return canvas.paragraph(column, y, _MEANING, CAPTION)


def _draw_badge(canvas: Canvas, column: Column, y: int, text: str, colour: Colour) -> int:
    style = Style(STRONG.size, BACKGROUND, "Semibold")
    canvas.fill(column.left, y, style.width(text) + 28, style.line_height + 8, colour)
    return canvas.text(column.left + 14, y + 5, text, style) + 3


def _draw_scale(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    """One neutral colour from end to end: a change of colour would be a cut-off."""
    canvas.fill(column.left, y, column.width, _TRACK_HEIGHT, RULE)
    canvas.fill(column.left, y, score.value * column.width, _TRACK_HEIGHT, MUTED)
    if score.verdict:
        canvas.fill(column.left + score.verdict.cutoff * column.width - 1, y - 8, 3, _TRACK_HEIGHT + 16, BLUE)
    canvas.fill(column.left + score.value * column.width - 2, y - 8, 5, _TRACK_HEIGHT + 16, BRIGHT)
    canvas.text(column.left, y + _TRACK_HEIGHT + 10, "0", CAPTION)
    return canvas.text(column.right, y + _TRACK_HEIGHT + 10, "1", CAPTION, "right")


def _draw_verdict(canvas: Canvas, column: Column, y: int, score: Score, verdict: Verdict) -> int:
    outcome = Style(34, AMBER if verdict.is_present else BRIGHT, "Semibold")
    y = canvas.text(column.left, y, score_words.outcome(verdict), outcome)
    y = canvas.paragraph(column, y, f"for {score_words.finding(verdict)}", BODY) + 14
    for label, value, style in (
        ("Cut-off", score_words.printed(score, verdict.cutoff), Style(BODY.size, BLUE)),
        ("Sensitivity here", f"{verdict.sensitivity_pct:.0f} %", BODY),
        ("Specificity here", f"{verdict.specificity_pct:.0f} %", BODY),
    ):
        canvas.text(column.left, y, label, style)
        canvas.text(column.right, y, value, STRONG, "right")
        y += _ROW
    return y
