"""Signing in to the console with a name and a token from the config, and signing out."""

import re

from anyio import to_thread
from fastapi import APIRouter, Request
from fastapi.responses import Response

from analyzers.output import counted
from node.config.access import Role
from node.site import Site
from node.web.auth import SIGN_IN, client_address, record_wrong_token, token_owner
from node.web.console.pages import ConsoleDep, FormDep, page, redirect
from node.web.dependencies import SiteDep
from node.web.roles import PUBLIC, requires

router = APIRouter()


@router.get(SIGN_IN)
@requires(PUBLIC)
async def show_sign_in(request: Request) -> Response:
    next_path = _local_path(request.query_params.get("next", ""))
    return redirect(next_path) if request.scope["session"] else _sign_in_page(request, next_path)


@router.post(SIGN_IN)
@requires(PUBLIC)
async def sign_in(request: Request, site: SiteDep, form: FormDep) -> Response:
    web, next_path, address = site.config.web, _local_path(form.get("next", "")), client_address(request)
    name, token = (form.get(field, "").strip() for field in ("name", "token"))
    assert web
    if seconds := request.app.state.login_throttle.wait_seconds(address):
        refusal = f"Too many wrong tokens. Try again in {counted(seconds, 'second')}."
        return _sign_in_page(request, next_path, 429, refusal)
    if token_owner(web.secrets, token.encode(), name.encode()) is None:
        if record_wrong_token(request, f"{name}:{token}"):
            # Do not record an unknown name: it may be a token, typed in the wrong field.
            await _audit(site, name if name in web.tokens else "unknown", "refused", address)
        return _sign_in_page(request, next_path, 403, "That name and token do not match.")
    if not web.accounts[name].role.includes(Role.READ):
        await _audit(site, name, "refused", address)
        return _sign_in_page(request, next_path, 403, "That token can only store images, by DICOMweb.")
    await _audit(site, name, "signed-in", address)
    response = redirect(next_path)
    request.app.state.sessions.begin(request, response, name, web.accounts[name], web.session_hours)
    return response


@router.post("/sign-out")
@requires(Role.READ)
async def sign_out(request: Request, console: ConsoleDep) -> Response:
    response = redirect(SIGN_IN)
    request.app.state.sessions.end(request, response)
    await _audit(console.site, console.session.user, "signed-out", client_address(request))
    return response


def _sign_in_page(
    request: Request, next_path: str, status: int = 200, refusal: str | None = None
) -> Response:
    return page(request, "sign_in", status, next_path=next_path, refusal=refusal, user=None)


def _local_path(wanted: str) -> str:
    """Prevent an open redirect. Browsers read `//host` as another site, even with a backslash or a tab."""
    return wanted if re.fullmatch(r"/(?!/)[\w./?=&%+~,-]*", wanted, re.ASCII) else "/"


async def _audit(site: Site, actor: str, action: str, address: str) -> None:
    def write() -> None:
        with site.ledger.write() as ledger:
            ledger.audit(actor, action, None, f"The console, from {address}")

    await to_thread.run_sync(write)
