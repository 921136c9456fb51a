"""The warning about result series that were made under other patient details."""

import pytest

from sr_templates.render import render
from sr_templates.types import Policy
from tests.reports.reading import datasets, overlapping_texts, page_text, texts
from tests.reports.sample_results import radiograph_result, with_scores

pytestmark = pytest.mark.slow

COPIED = ("9001 Parametric response map report", "9003 Parametric response map SR")
WARNING = (
    "If this study contains any of the following series, do not use them. They were made under other "
    "patient details: 9001 Parametric response map report; 9003 Parametric response map SR."
)


def test_the_warning_is_the_first_text_of_every_object(result):
    objects = datasets(render(with_scores(result, "copd"), Policy(version=2, copied_series=COPIED)))

    assert {each.Modality for each in objects} == {"SEG", "SR", "OT"}
    for each in objects:
        if each.Modality == "SR":
            first = each.ContentSequence[0].ContentSequence[0]
            assert (first.ConceptNameCodeSequence[0].CodeMeaning, first.TextValue) == ("Warning", WARNING)
            assert "PredecessorDocumentsSequence" not in each
        else:
            assert each.ImageComments.splitlines()[0] == f"Patient identity warning: {WARNING}"


@pytest.mark.parametrize("page", ["findings", "score"])
def test_a_page_lists_every_copied_series_above_its_summary(result, tmp_path, drawn, page):
    copied = tuple(f"{number} Parametric response map report" for number in range(9001, 9021))
    shown = result if page == "findings" else radiograph_result(tmp_path)
    render(shown, Policy(dicom=False, version=2, copied_series=copied))

    above_summary, _ = page_text(drawn).split("Version 2, replaces")
    assert all(part in above_summary for part in ("Patient identity warning", "do not use them", *copied))
    assert overlapping_texts(drawn) == []
    assert all(right <= 1860 for _, (_, _, right, _) in drawn)


def test_other_results_have_no_such_warning(result, drawn):
    objects = datasets(render(result, Policy(version=2)))

    shown = texts(drawn) + [each.get("ImageComments", "") for each in objects]
    assert not any("other patient" in text for text in shown)
