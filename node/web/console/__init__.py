"""The web console: pages rendered on the node, for whoever has signed in."""

from fastapi import APIRouter, Depends

from node.web.console import pages, peers_and_models, sign_in, study, upload, worklist
from node.web.console.pages import visit_of

# MERGED: All of the console's routes.


router = APIRouter()
for part in (pages, sign_in):
    router.include_router(part.router)
for part in (worklist, study, upload, peers_and_models):
    router.include_router(part.router, dependencies=[Depends(visit_of)])
