"""A score's page: the score on its scale, its Grad-CAM, and what the model rests on."""

from PIL.Image import Image

from analyzers.results import Attention2d, Score
from sr_templates.pages.canvas import BODY, CAPTION, QUIET, Canvas, Column
from sr_templates.pages.ct_views import draw_ct_views
from sr_templates.pages.heat import draw_heat_legend
from sr_templates.pages.radiograph_views import draw_radiograph_views
from sr_templates.pages.remarks import draw_remarks, remark_lines
from sr_templates.pages.score_scale import draw_score
from sr_templates.pages.sheet import GUTTER, TEXT, WIDTH, draw_opening, finished
from sr_templates.palettes import recoloured
from sr_templates.report import ScoreReport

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
