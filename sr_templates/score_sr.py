"""A score as an SR of its own, with one measurement group (TID 1501)."""

from collections.abc import Iterator, Sequence

from analyzers.results import Attention2d, Unit, Verdict
from sr_templates import codes, score_words
from sr_templates import content_items as content
from sr_templates.content_items import CONTAINS, CONTEXT, MODIFIER
from sr_templates.encoding import Item
from sr_templates.references import frame_reference, nearest_frame, reference
from sr_templates.rendering import RenderedObject
from sr_templates.report import ScoreReport, shown_source
from sr_templates.series import Series, new_uid
from sr_templates.sr_document import caption, sr_document

_PERCENT = Unit(codes.PERCENT, "%", 0)


def score_sr(series: Series[ScoreReport], grad_cam: RenderedObject) -> RenderedObject:
    score = series.report.score
    procedure = codes.IMAGING if isinstance(score.attention, Attention2d) else codes.CT
    statements = [(codes.MODEL_BASIS, score.basis), *((codes.CAVEAT, text) for text in score.caveats)]
    group = content.container(codes.MEASUREMENT_GROUP, list(_group(series, grad_cam)), template_id="1501")
    return sr_document(series, f"{score.task}-sr", procedure, [group], [grad_cam], statements)


def _group(series: Series[ScoreReport], grad_cam: RenderedObject) -> Iterator[Item]:
    report, score = series.report, series.report.score
    algorithm, unit = _algorithm(report), Unit(codes.FROM_0_TO_1, "", score_words.decimals(score))
    yield content.text(CONTEXT, codes.TRACKING_ID, report.title)
    yield content.uid(CONTEXT, codes.TRACKING_UID, new_uid())
    yield content.image(codes.VISUAL_EXPLANATION, reference(grad_cam))
    yield caption(report, f"{score_words.defined(report.title, score)}. The point marks no lesion")
    name = codes.SCORE if score.verdict else codes.RESEARCH_SCORE
    yield content.number(name, score.value, unit, [_centre(series), *algorithm])
    if score.verdict:
        yield from _verdict(score.verdict, unit, algorithm)


def _verdict(verdict: Verdict, unit: Unit, algorithm: Sequence[Item]) -> Iterator[Item]:
    """The finding is the question and not the answer, so that no viewer shows an absent one as found."""
    yield content.number(codes.CUTOFF, verdict.cutoff, unit, algorithm)
    yield content.number(codes.SENSITIVITY, verdict.sensitivity_pct, _PERCENT, algorithm)
    yield content.number(codes.SPECIFICITY, verdict.specificity_pct, _PERCENT, algorithm)
    yield content.code(CONTAINS, verdict.finding, codes.PRESENT if verdict.is_present else codes.ABSENT)


def _algorithm(report: ScoreReport) -> list[Item]:
    """TID 4019. Only the checksum tells one version of a model from another."""
    parameters = (f"{report.result.analyzer} {report.result.version}", *report.parameters)
    return [
        content.text(MODIFIER, codes.ALGORITHM_NAME, report.score.model),
        content.text(MODIFIER, codes.ALGORITHM_VERSION, f"SHA-256 {report.score.checksum}"),
        *(content.text(MODIFIER, codes.ALGORITHM_PARAMETERS, text) for text in parameters),
    ]


def _centre(series: Series[ScoreReport]) -> Item:
    """OHIF cannot open a group without a point. A score is of the whole image, so this marks no lesion."""
    source = shown_source(series.report.result)
    _, frame = nearest_frame(source, len(source.frames) // 2)
    centre = (series.header.columns / 2, series.header.rows / 2)
    return content.point(codes.SOURCE_OF_MEASUREMENT, centre, frame_reference(frame))
