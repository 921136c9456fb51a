"""What the console's pages share: static files, templates, the signed-in request and form parsing."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from mimetypes import guess_type
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from jinja2 import Environment, PackageLoader, StrictUndefined

from analyzers.product import VERSION
from node.config.access import Role
from node.ledger.database import Transaction
from node.ledger.tables import StudyRow
from node.site import Site
from node.web.auth import STATIC
from node.web.console import formatting
from node.web.dependencies import AUDIT_SECONDS, SiteDep
from node.web.roles import PUBLIC, may, requires
from node.web.sessions import Session

MAX_FIELD_BYTES, MAX_FORM_BYTES = 4096, 2**15
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

_FONTS = files("weblate_fonts") / "static" / "weblate_fonts" / "source-sans" / "woff2"
_ASSETS = {
    **{file.name: file.read_bytes() for file in (files("node.web.console") / "static").iterdir()},
    **{
        f"{weight.lower()}.woff2": (_FONTS / f"SourceSans3-{weight}.ttf.woff2").read_bytes()
        for weight in ("Light", "Regular", "Semibold")
    },
}
# Every asset's URL contains this, so that a browser can cache the assets until an upgrade changes them.
_ASSETS_DIGEST = hashlib.sha256(b"".join(content for _, content in sorted(_ASSETS.items()))).hexdigest()[:12]

router = APIRouter()


def asset_url(name: str) -> str:
    return f"{STATIC}{_ASSETS_DIGEST}/{name}"


@router.get(asset_url("{name}"))
@requires(PUBLIC)
async def fetch_asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    headers = {"Cache-Control": "max-age=31536000, immutable"}
    return Response(_ASSETS[name], headers=headers, media_type=guess_type(name)[0])


@router.get("/signed-in", status_code=204)
@requires(Role.READ)
async def check_sign_in() -> None:
    """A page whose live update is off asks this, so that it is cleared when its sign-in ends."""


_TEMPLATES = Environment(
    loader=PackageLoader("node.web.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {"asset_url": asset_url, "version": VERSION, "figures": formatting}
_TEMPLATES.filters |= formatting.FILTERS


def page(request: Request, template: str, status: int = 200, **context: object) -> HTMLResponse:
    session, site = request.scope.get("session"), request.app.state.site
    shared = {
        "user": session and session.user,
        "may": partial(may, request),
        "ae_title": site.config.ae_title,
        "is_paused": session and site.data.pause_marker.exists(),
    }
    html = _TEMPLATES.get_template(f"{template}.html").render(shared | context)
    return HTMLResponse(html, status, {"Content-Security-Policy": CONTENT_SECURITY_POLICY})


def error_page(request: Request, status: int, message: str) -> HTMLResponse:
    return page(request, "error", status, title=HTTPStatus(status).phrase, message=message)


def redirect(path: str) -> RedirectResponse:
    """Give a path without scheme or host, so that the redirect also works behind a proxy."""
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)


@dataclass(frozen=True)
class ConsoleRequest:
    """A request from a browser that has signed in."""

    request: Request
    site: Site
    session: Session

    def page(self, template: str, **context: object) -> HTMLResponse:
        return page(self.request, template, 200, **context)

    def may(self, needed: Role) -> bool:
        return may(self.request, needed)

    def audit(self, action: str, detail: str, study_uid: str | None = None) -> None:
        with self.site.ledger.write() as ledger:
            ledger.audit(self.session.user, action, study_uid, detail)

    def audit_once(self, action: str, detail: str, study_uid: str | None = None) -> None:
        """Audit at most once in `AUDIT_SECONDS`, because an open page refreshes every few seconds."""
        key = ("audited", action, detail, study_uid or "")
        if time.time() >= (self.session.get(*key) or 0):
            self.audit(action, detail, study_uid)
            self.session.put(*key, note=time.time() + AUDIT_SECONDS)

    def audit_reading(self, study_uid: str) -> None:
        self.audit_once("read", "In the console", study_uid)


async def require_session(request: Request, site: SiteDep) -> ConsoleRequest:
    """Refuse a token in a header, because a browser would keep sending it after the sign-out."""
    if session := request.scope["session"]:
        return ConsoleRequest(request, site, session)
    raise HTTPException(403, "Sign in with a browser to use the console. DICOMweb is at /dicom-web.")


async def _read_form(request: Request) -> Mapping[str, str]:
    if (
        "transfer-encoding" in request.headers
        or int(request.headers.get("content-length", 0)) > MAX_FORM_BYTES
    ):
        raise HTTPException(413, "The form is too long, or does not state its length.")
    form = await request.form(max_files=0, max_fields=8, max_part_size=MAX_FIELD_BYTES)
    return {name: str(value) for name, value in form.items()}


ConsoleDep = Annotated[ConsoleRequest, Depends(require_session)]
FormDep = Annotated[Mapping[str, str], Depends(_read_form)]


def study_or_404(ledger: Transaction, uid: str | None) -> StudyRow:
    if uid and (study := ledger.find_study(uid)):
        return study
    raise HTTPException(404, "This study is not on the node. It may have been deleted.")
