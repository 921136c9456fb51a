"""Report pages and Grad-CAM, as the PACS gets them. One that no longer stands says so in its pixels."""

from io import BytesIO
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response
from PIL import Image, ImageDraw

from analyzers.dicom.part10 import PIXEL_TAGS, open_stored_file
from node.console.study import mark_of
from node.console.visits import TheVisit, study_named
from node.ledger import reports
from node.web.dependencies import STUDY, PathUidsDep
from sr_templates.pages.canvas import BRIGHT
from sr_templates.pages.typography import Style

_BAND, _BAND_HEIGHT = (176, 32, 36), 96
_STAMP = Style(48, BRIGHT, "Semibold")

router = APIRouter()


@router.get(STUDY + "/pages/{instance}")
def show_picture(visit: TheVisit, target: PathUidsDep) -> Response:
    with visit.site.ledger.read() as ledger:
        report = reports.report(ledger, study_named(ledger, target.study))
    pages = {page.uid: (page, result) for result in report.results for page in result.pages}
    if target.instance not in pages:
        raise HTTPException(404, "The study has no such page, or retention has freed it.")
    page, result = pages[target.instance]
    visit.audit_reading(report.uid)
    picture, file = _read(visit.site.data.root / page.path), BytesIO()
    if mark := mark_of(result, report):
        picture = _stamped(picture, f"{mark.word}: do not use this result")
    picture.save(file, "PNG", compress_level=2)
    return Response(file.getvalue(), media_type="image/png")


def _read(path: Path) -> Image.Image:
    with open_stored_file(path) as stored:
        pixels = stored.bulk[PIXEL_TAGS[0]]
        content = b"".join(stored.read(pixels, 0, pixels.length or 0))
        return Image.frombytes("RGB", (stored.dataset.Columns, stored.dataset.Rows), content)


def _stamped(picture: Image.Image, text: str) -> Image.Image:
    sheet = Image.new("RGB", (picture.width, picture.height + _BAND_HEIGHT), _BAND)
    sheet.paste(picture.convert("L"), (0, _BAND_HEIGHT))
    centre = (sheet.width / 2, _BAND_HEIGHT / 2)
    ImageDraw.Draw(sheet).text(centre, text, _STAMP.colour, _STAMP.font(text), anchor="mm")
    return sheet
