"""The web console: server-rendered pages for users who have signed in."""

from fastapi import APIRouter, Depends

from node.web.console import (
    actions,
    export,
    pages,
    patient,
    peers_and_models,
    sign_in,
    study,
    upload,
    viewer,
    worklist,
)

router = APIRouter()
for part in (pages, sign_in):
    router.include_router(part.router)
for part in (worklist, export, study, viewer, actions, patient, upload, peers_and_models):
    router.include_router(part.router, dependencies=[Depends(pages.require_session)])
