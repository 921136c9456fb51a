"""A score's page: the score on its scale, its Grad-CAM, and the model's training data and caveats."""

from PIL.Image import Image

from analyzers.results import Score, Verdict
from sr_templates import score_text
from sr_templates.pages import sections, theme
from sr_templates.pages.canvas import Canvas, Column
from sr_templates.pages.grad_cam import draw_grad_cam
from sr_templates.pages.sections import CONTENT, GAP, PAGE_WIDTH
from sr_templates.pages.theme import BODY, BOLD, CAPTION, Colour, TextStyle
from sr_templates.report import ScoreReport

_SCALE_HEIGHT, _ROW_HEIGHT, _BULLET_INDENT = 14, 36, 22
_EXPLANATION = (
    "A higher score means a closer resemblance to the model’s training cases with the disease. "
    "It is not this patient’s probability of disease."
)


def score_page(report: ScoreReport) -> Image:
    """Return a single page, however long, so that a score is never seen without its caveats."""
    canvas, score = Canvas(PAGE_WIDTH), report.score
    number, images = CONTENT.split((3, 10), GAP)
    top = sections.draw_summary(canvas, report) + 28
    y = max(draw_grad_cam(canvas, images, top, report), _draw_score(canvas, number, top, score)) + 28
    model, caveats = CONTENT.split((1, 1), GAP)
    y = max(_draw_model(canvas, model, y, score), _draw_caveats(canvas, caveats, y, score))
    if lines := sections.remark_lines(report, CONTENT):
        y = sections.draw_remarks(canvas, CONTENT, canvas.heading(CONTENT, y + 26, "Remarks") + 3, lines)
    return sections.finish_report_page(canvas, y, report)


def _draw_score(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    badge = ("VALIDATED AT THIS SITE", theme.BLUE) if score.verdict else ("RESEARCH ONLY", theme.AMBER)
    if score.has_failed_validation:
        y = _draw_badge(canvas, column, y, "FAILED LATEST VALIDATION", theme.AMBER) + 8
    y = canvas.paragraph(column, _draw_badge(canvas, column, y, *badge) + 20, score.title, theme.KEY_LABEL)
    if name := score_text.full_name(score):
        y = canvas.paragraph(column, y, f"({name})", CAPTION) + 4
    y = canvas.text(column.left - 3, y - 16, score_text.format_score(score, score.value), theme.KEY_NUMBER)
    y = _draw_scale(canvas, column, y, score) + 20
    if score.verdict:
        y = _draw_verdict(canvas, column, y, score, score.verdict) + 16
    return canvas.paragraph(column, y, _EXPLANATION, CAPTION)


def _draw_badge(canvas: Canvas, column: Column, y: int, text: str, colour: Colour) -> int:
    canvas.fill(column.left, y, BOLD.width(text) + 28, BOLD.line_height + 8, colour)
    return canvas.text(column.left + 14, y + 5, text, BOLD.in_colour(theme.BACKGROUND)) + 3


def _draw_scale(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    """The scale is grey throughout, because a change of colour would suggest a cut-off."""
    left, width = column
    canvas.fill(left, y, width, _SCALE_HEIGHT, theme.RULE)
    canvas.fill(left, y, score.value * width, _SCALE_HEIGHT, theme.MUTED)
    if score.verdict:
        canvas.fill(left + score.verdict.cutoff * width - 1, y - 8, 3, _SCALE_HEIGHT + 16, theme.BLUE)
    canvas.fill(left + score.value * width - 2, y - 8, 5, _SCALE_HEIGHT + 16, theme.BRIGHT)
    canvas.text(left, y + _SCALE_HEIGHT + 10, "0", CAPTION)
    return canvas.text(column.right, y + _SCALE_HEIGHT + 10, "1", CAPTION, "right")


def _draw_verdict(canvas: Canvas, column: Column, y: int, score: Score, verdict: Verdict) -> int:
    large = TextStyle(34, theme.AMBER if verdict.is_present else theme.BRIGHT, "Semibold")
    y = canvas.text(column.left, y, score_text.positive_or_negative(verdict), large)
    y = canvas.paragraph(column, y, f"for {score_text.finding_name(verdict)}", BODY) + 14
    for label, value, style in (
        ("Cut-off", score_text.format_score(score, verdict.cutoff), BODY.in_colour(theme.BLUE)),
        ("Sensitivity at this site", f"{verdict.sensitivity_pct:.0f} %", BODY),
        ("Specificity at this site", f"{verdict.specificity_pct:.0f} %", BODY),
    ):
        canvas.text(column.left, y, label, style)
        canvas.text(column.right, y, value, BOLD, "right")
        y += _ROW_HEIGHT
    return y


def _draw_model(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    y = canvas.heading(column, y, f"Model: {score.model}") + 3
    y = canvas.paragraph(column, y, score.basis, BODY) + 6
    return canvas.paragraph(column, y, f"SHA-256 {score.checksum}", CAPTION)


def _draw_caveats(canvas: Canvas, column: Column, y: int, score: Score) -> int:
    if score.caveats:
        y = canvas.heading(column, y, "Caveats")
    for caveat in score.caveats:
        canvas.text(column.left, y + 3, "•", theme.SECONDARY)
        y = canvas.paragraph(column.indent(_BULLET_INDENT), y + 3, caveat, BODY)
    return y
