"""Ending the pause in delivery that a restored node starts in."""

from fastapi import APIRouter
from fastapi.responses import Response

from node.config.access import Role
from node.ledger import admin_actions
from node.web.auth import SIGNED_OUT
from node.web.console.pages import ConsoleDep, redirect
from node.web.console.previews import resume_consequences
from node.web.roles import requires

router = APIRouter()


@router.get("/resume")
@requires(Role.ADMIN)
def confirm(console: ConsoleDep) -> Response:
    if not console.site.data.pause_marker.exists():
        return redirect("/")
    with console.site.ledger.read() as ledger:
        was_signed_out = SIGNED_OUT in console.request.query_params
        return console.page("resume", consequences=resume_consequences(ledger), was_signed_out=was_signed_out)


@router.post("/resume")
@requires(Role.ADMIN)
def resume(console: ConsoleDep) -> Response:
    with console.site.ledger.write() as ledger:
        admin_actions.resume_delivery(ledger, console.site.data, console.session.user)
    return redirect("/")
