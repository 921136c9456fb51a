import pytest
from PIL import ImageDraw

from tests.reports.sample_results import block_chest, prm_result, write_scan


@pytest.fixture
def drawn(monkeypatch):
    """Every text that Pillow draws on a page, with its bounding box."""
    texts, draw_text = [], ImageDraw.ImageDraw.text

    def record(draw, xy, text, fill, font, anchor):
        if draw.im.size[0] == 1920:
            texts.append((text.replace("\u00a0", " "), draw.textbbox(xy, text, font, anchor)))
        draw_text(draw, xy, text, fill, font, anchor)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return texts


@pytest.fixture(scope="session")
def result(tmp_path_factory):
    """A small response map with lobes, whose two scans are on disk."""
    volume, sides, prm = block_chest()
    inspiration, expiration = (write_scan(volume, tmp_path_factory.mktemp("ct")) for _ in range(2))
    return prm_result(inspiration, expiration.source, sides, prm, lobes=True)
