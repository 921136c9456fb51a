"""A score's page: the score on its scale, its Grad-CAM, and what the model rests on."""

from PIL.Image import Image

from analyzers.results import Attention2d, Score, Verdict
from sr_templates import score_text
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
    QUIET,
    RULE,
    STRONG,
    Canvas,
    Colour,
    Column,
    TextStyle,
)
from sr_templates.pages.grad_cam import draw_ct_views, draw_heat_legend, draw_radiograph_views
from sr_templates.pages.sections import (
    GUTTER,
    TEXT,
    WIDTH,
    draw_opening,
    draw_remarks,
    finished,
    remark_lines,
)
from sr_templates.report import ScoreReport, recoloured

_BULLET = 22


def score_page(report: ScoreReport) -> Image:
    """One page, however long, so that no score is ever seen without its caveats."""
    canvas, score = Canvas(WIDTH), report.score
    number, pictures = TEXT.split((3, 10), GUTTER)
    top = draw_opening(canvas, report) + 28
    below_pictures = draw_heat_legend(canvas, pictures, _draw_attention(canvas, pictures, top, report) + 14)
    y = max(draw_score(canvas, number, top, score), below_pictures) + 28
    model, caveats = TEXT.split((1, 1), GUTTER)
    y = max(_draw_model(canvas, model, y, score), _draw_caveats(canvas, caveats, y, score))
    if lines := remark_lines(report, TEXT):
        y = draw_remarks(canvas, TEXT, canvas.heading(TEXT, y + 26, "Remarks") + 3, lines)
    return finished(canvas, y, report)


def _draw_attention(canvas: Canvas, column: Column, y: int, report: ScoreReport) -> int:
    attention, findings = report.score.attention, report.result.findings
    if isinstance(attention, Attention2d):
        return draw_radiograph_views(canvas, column, y, attention)
    assert findings  # a voxel map lies over their reference
    label_map = recoloured(findings.label_maps[0], report.policy.palette)
    return draw_ct_views(canvas, column, y, findings, label_map, attention)


def _draw_model(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    y = canvas.heading(column, y, f"Model: {score.model}") + 3
    y = canvas.paragraph(column, y, score.basis, BODY) + 6
    return canvas.paragraph(column, y, f"SHA-256 {score.checksum}", CAPTION)


def _draw_caveats(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    if score.caveats:
        y = canvas.heading(column, y, "Caveats")
    for caveat in score.caveats:
        canvas.text(column.left, y + 3, "•", QUIET)
        y = canvas.paragraph(Column(column.left + _BULLET, column.width - _BULLET), y + 3, caveat, BODY)
    return y


# MERGED: A score in large figures and on its scale, with what its evidence allows to be said beside it.


_TRACK_HEIGHT = 14
_ROW = 36
_MEANING = "Higher is more like the model’s training cases with the disease. It is not this patient’s risk."


def draw_score(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    badge = ("VALIDATED AT THIS SITE", BLUE) if score.verdict else ("RESEARCH ONLY", AMBER)
    y = canvas.paragraph(column, _draw_badge(canvas, column, y, *badge) + 20, score.title, KEY_LABEL)
    if definition := score_text.definition(score):
        y = canvas.paragraph(column, y, f"({definition})", CAPTION) + 4
    y = canvas.text(column.left - 3, y - 16, score_text.format_score(score, score.value), KEY_NUMBER)
    y = _draw_scale(canvas, column, y, score) + 20
    if score.verdict:
        y = _draw_verdict(canvas, column, y, score, score.verdict) + 16
    return canvas.paragraph(column, y, _MEANING, CAPTION)


def _draw_badge(canvas: Canvas, column: Column, y: int, text: str, colour: Colour) -> int:
    style = TextStyle(STRONG.size, BACKGROUND, "Semibold")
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
    outcome = TextStyle(34, AMBER if verdict.is_present else BRIGHT, "Semibold")
    y = canvas.text(column.left, y, score_text.outcome(verdict), outcome)
    y = canvas.paragraph(column, y, f"for {score_text.finding(verdict)}", BODY) + 14
    for label, value, style in (
        ("Cut-off", score_text.format_score(score, verdict.cutoff), TextStyle(BODY.size, BLUE)),
        ("Sensitivity here", f"{verdict.sensitivity_pct:.0f} %", BODY),
        ("Specificity here", f"{verdict.specificity_pct:.0f} %", BODY),
    ):
        canvas.text(column.left, y, label, style)
        canvas.text(column.right, y, value, STRONG, "right")
        y += _ROW
    return y
