"""Signing in with a name and a token from the config, and out again."""

import re

from anyio import to_thread
from fastapi import APIRouter, Request
from fastapi.responses import Response

from node.site import Site
from node.web.auth import SIGN_IN, client_address, record_wrong_token, token_owner
from node.web.console.pages import Fields, TheVisit, go_to, page
from node.web.dependencies import SiteDep
from node.wording import counted

router = APIRouter()


@router.get(SIGN_IN)
async def ask_for_token(request: Request) -> Response:
    onward = _onward(request.query_params.get("next", ""))
    return go_to(onward) if request.scope["session"] else _form(request, onward)


@router.post(SIGN_IN)
async def sign_in(request: Request, site: SiteDep, fields: Fields) -> Response:
    web, onward, address = site.config.web, _onward(fields.get("next", "")), client_address(request)
    name, token = (fields.get(field, "").strip() for field in ("name", "token"))
    assert web
    if seconds := request.app.state.login_throttle.wait_seconds(address):
        refusal = f"Too many wrong tokens. Try again in {counted(seconds, 'second')}."
        return _form(request, onward, 429, refusal)
    if token_owner(web.tokens, token.encode(), name.encode()) is None:
        if record_wrong_token(request, f"{name}:{token}"):
            # An unknown name may be a token, typed in the wrong field.
            await _audit(site, name if name in web.tokens else "unknown", "refused", address)
        return _form(request, onward, 403, "That name and token do not match.")
    await _audit(site, name, "signed-in", address)
    response = go_to(onward)
    request.app.state.sessions.begin(request, response, name, web.tokens[name], web.session_hours)
    return response


@router.post("/sign-out")
async def sign_out(request: Request, visit: TheVisit) -> Response:
    response = go_to(SIGN_IN)
    request.app.state.sessions.end(request, response)
    await _audit(visit.site, visit.session.user, "signed-out", client_address(request))
    return response


def _form(request: Request, onward: str, status: int = 200, refusal: str | None = None) -> Response:
    return page(request, "sign_in", status, onward=onward, refusal=refusal, user=None)


def _onward(wanted: str) -> str:
    """Only a path of this origin. Browsers take `//host`, also with a backslash or a tab, for another."""
    return wanted if re.fullmatch(r"/(?!/)[\w./?=&%+~,-]*", wanted, re.ASCII) else "/"


async def _audit(site: Site, actor: str, action: str, address: str) -> None:
    def write() -> None:
        with site.ledger.write() as ledger:
            ledger.audit(actor, action, None, f"The console, from {address}")

    await to_thread.run_sync(write)
