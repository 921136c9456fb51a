"""The stylesheet, the scripts and the report pages' own typeface. Anyone may fetch them."""

import hashlib
from importlib.resources import files
from mimetypes import guess_type

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response

from node.web.auth import STATIC

_FONTS = files("weblate_fonts") / "static" / "weblate_fonts" / "source-sans" / "woff2"
_CONTENTS = {
    **{file.name: file.read_bytes() for file in (files("node.console") / "static").iterdir()},
    **{
        f"{weight.lower()}.woff2": (_FONTS / f"SourceSans3-{weight}.ttf.woff2").read_bytes()
        for weight in ("Light", "Regular", "Semibold")
    },
}
# It is in every asset's URL, so that a browser may keep them until an upgrade.
_EDITION = hashlib.sha256(b"".join(content for _, content in sorted(_CONTENTS.items()))).hexdigest()[:12]

router = APIRouter()


def asset_url(name: str) -> str:
    return f"{STATIC}{_EDITION}/{name}"


@router.get(asset_url("{name}"))
async def fetch_asset(name: str) -> Response:
    if name not in _CONTENTS:
        raise HTTPException(404)
    headers = {"Cache-Control": "max-age=31536000, immutable"}
    return Response(_CONTENTS[name], headers=headers, media_type=guess_type(name)[0])
