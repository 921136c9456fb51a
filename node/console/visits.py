"""What a route gets from a request: who is signed in, and their form."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.responses import HTMLResponse

from node.console.pages import page
from node.ledger.database import Transaction
from node.ledger.tables import StudyRow
from node.site import Site
from node.web.dependencies import SiteDep
from node.web.dicomweb.wado import AUDIT_SECONDS
from node.web.sessions import Session

FIELD_BYTES, FORM_BYTES = 4096, 2**15


@dataclass(frozen=True)
class Visit:
    request: Request
    site: Site
    session: Session

    def page(self, template: str, **context: object) -> HTMLResponse:
        return page(self.request, template, 200, **context)

    def audit(self, action: str, detail: str, study_uid: str | None = None) -> None:
        with self.site.ledger.write() as ledger:
            ledger.audit(self.session.user, action, study_uid, detail)

    def audit_once(self, action: str, detail: str, study_uid: str | None = None) -> None:
        """For what a live page repeats every few seconds."""
        key = ("audited", action, detail, study_uid or "")
        if time.time() >= (self.session.recall(*key) or 0):
            self.audit(action, detail, study_uid)
            self.session.keep(*key, note=time.time() + AUDIT_SECONDS)

    def audit_reading(self, study_uid: str) -> None:
        self.audit_once("read", "In the console", study_uid)


async def visit_of(request: Request, site: SiteDep) -> Visit:
    """A token in a header will not do: a browser would go on sending it after the sign-out."""
    if session := request.scope["session"]:
        return Visit(request, site, session)
    raise HTTPException(403, "The console is for a browser that has signed in. DICOMweb is at /dicom-web.")


async def _fields(request: Request) -> Mapping[str, str]:
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > FORM_BYTES:
        raise HTTPException(413, "The form is too long, or does not state its length.")
    form = await request.form(max_files=0, max_fields=8, max_part_size=FIELD_BYTES)
    return {name: str(value) for name, value in form.items()}


TheVisit = Annotated[Visit, Depends(visit_of)]
Fields = Annotated[Mapping[str, str], Depends(_fields)]


def study_named(ledger: Transaction, uid: str | None) -> StudyRow:
    if uid and (study := ledger.find_study(uid)):
        return study
    raise HTTPException(404, "The node holds no such study. It may have been deleted.")
