import pytest
from PIL import Image
from pydicom.uid import generate_uid

from sr_templates import render
from sr_templates.objects import captures
from tests.notices.harness import NoticeHarness


@pytest.fixture
def uid():
    return generate_uid()


@pytest.fixture
def blank_pages(monkeypatch):
    """Drawing takes most of the time, and tests/reports looks at the pages."""
    blank = Image.new("RGB", (2, 2))
    monkeypatch.setattr(render, "report_pages", lambda report: (blank,))
    monkeypatch.setattr(render, "score_page", lambda report: blank)
    monkeypatch.setattr(render, "comparison_page", lambda *arguments: blank)
    monkeypatch.setattr(render, "notice_page", lambda *arguments: blank)
    monkeypatch.setattr(captures, "axial_overlays", lambda report: ())


@pytest.fixture
def make_harness(tmp_path, blank_pages):
    harnesses = []

    def make(**settings):
        harnesses.append(NoticeHarness(tmp_path, **settings))
        return harnesses[-1]

    yield make
    for harness in harnesses:
        harness.ledger.close()


@pytest.fixture
def harness(make_harness):
    return make_harness()
