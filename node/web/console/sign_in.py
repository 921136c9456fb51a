"""Signing in to the console with a name and a token, or by single sign-on, and signing out."""

import logging
import re
from secrets import token_hex

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import Response

from analyzers.input_checks import printable
from analyzers.output import counted
from node.config.access import OIDC_CALLBACK, OidcSettings, Role
from node.site import Site
from node.web import oidc
from node.web.auth import OIDC_START, SIGN_IN, client_address, record_wrong_token, token_owner
from node.web.console.pages import ConsoleDep, FormDep, page, redirect
from node.web.dependencies import SiteDep
from node.web.roles import PUBLIC, requires

log = logging.getLogger(__name__)

OIDC_COOKIE = "parenchyma-oidc-"  # followed by the state, so that several tabs can sign in at once
OIDC_SECONDS = 900  # allowed for signing in at the provider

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
        return _sign_in_page(request, next_path, 429, refusal, name)
    if token_owner(web.secrets, token.encode(), name.encode()) is None:
        if record_wrong_token(request, f"{name}:{token}"):
            # Do not record an unknown name: it may be a token, typed in the wrong field.
            await _audit(site, name if name in web.tokens else "unknown", "refused", address)
        return _sign_in_page(request, next_path, 403, "That name and token do not match.", name)
    if not (account := web.accounts[name]).role.includes(Role.READ):
        await _audit(site, name, "refused", address)
        return _sign_in_page(request, next_path, 403, "That token can only store images, by DICOMweb.", name)
    await _audit(site, name, "signed-in", address)
    response = redirect(next_path)
    request.app.state.sessions.begin(request, response, name, account.role, account)
    return response


@router.get(OIDC_START)
@requires(PUBLIC)
async def start_single_sign_on(request: Request, site: SiteDep) -> Response:
    settings, next_path = _oidc_settings(site), _local_path(request.query_params.get("next", ""))
    state, verifier = token_hex(16), token_hex(32)
    try:
        response = redirect(await oidc.authorization_url(settings, state, verifier))
    except Exception as error:  # noqa: BLE001  (Authlib passes on the errors of the libraries that it uses)
        return _provider_failure(request, next_path, error)
    # The browser keeps the secret, so a caller who has not signed in uses none of the node's memory.
    name, value = OIDC_COOKIE + state, verifier + next_path
    response.set_cookie(
        name, value, OIDC_SECONDS, path=OIDC_CALLBACK, secure=settings.is_https, httponly=True
    )
    return response


@router.get(OIDC_CALLBACK)
@requires(PUBLIC)
async def finish_single_sign_on(request: Request, site: SiteDep, state: str = "", code: str = "") -> Response:
    settings, cookie = _oidc_settings(site), OIDC_COOKIE + state
    verifier, _, path = request.cookies.get(cookie, "").partition("/")
    if not (verifier and re.fullmatch("[0-9a-f]+", state)):
        refusal = "That sign-in has expired, or did not begin in this browser. Try again."
        return _sign_in_page(request, "/", 400, refusal)
    response = await _admit(request, site, settings, code, verifier, _local_path(f"/{path}"))
    response.delete_cookie(cookie, OIDC_CALLBACK, secure=settings.is_https, httponly=True)
    return response


async def _admit(
    request: Request, site: Site, settings: OidcSettings, code: str, verifier: str, next_path: str
) -> Response:
    if not code:
        log.warning("The sign-on provider refused a sign-in: %.100r.", request.query_params.get("error"))
        return _sign_in_page(request, next_path, 403, "The sign-on provider did not sign you in.")
    try:
        person = await oidc.identify(settings, code, verifier)
    except Exception as error:  # noqa: BLE001
        return _provider_failure(request, next_path, error)
    role = settings.role_of(person.groups)
    who = f"{client_address(request)}, subject {person.subject}, role {role or 'none'}"
    await _audit(site, person.name, "signed-in" if role else "refused", who)
    if role is None:
        log.warning("%s is in no group of web.oidc.roles. The groups: %.500r.", person.name, person.groups)
        refusal = "You are in no group that may use this node. Ask its administrator."
        return _sign_in_page(request, next_path, 403, refusal)
    request.app.state.sessions.begin(request, response := redirect(next_path), person.name, role, settings)
    return response


def _oidc_settings(site: Site) -> OidcSettings:
    if site.config.web and site.config.web.oidc:
        return site.config.web.oidc
    raise HTTPException(404, "Single sign-on is not set up on this node.")


def _provider_failure(request: Request, next_path: str, error: Exception) -> Response:
    log.warning("Single sign-on failed. %s: %.500s", type(error).__name__, printable(str(error)))
    refusal = "Single sign-on failed. The node’s log has the cause. Tokens still work."
    return _sign_in_page(request, next_path, 502, refusal)


@router.post("/sign-out")
@requires(Role.READ)
async def sign_out(request: Request, console: ConsoleDep) -> Response:
    response = redirect(SIGN_IN)
    request.app.state.sessions.end(request, response)
    await _audit(console.site, console.session.user, "signed-out", client_address(request))
    return response


def _sign_in_page(
    request: Request, next_path: str, status: int = 200, refusal: str | None = None, name: str = ""
) -> Response:
    shown = {"name": name, "has_oidc": request.app.state.site.config.web.oidc is not None}
    return page(request, "sign_in", status, next_path=next_path, refusal=refusal, user=None, **shown)


def _local_path(wanted: str) -> str:
    """Prevent an open redirect. Browsers read `//host` as another site, even with a backslash or a tab."""
    return wanted if re.fullmatch(r"/(?!/)[\w./?=&%+~,-]*", wanted, re.ASCII) else "/"


async def _audit(site: Site, actor: str, action: str, source: str) -> None:
    def write() -> None:
        with site.ledger.write() as ledger:
            ledger.audit(actor, action, None, f"The console, from {source}")

    await to_thread.run_sync(write)
