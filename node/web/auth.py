"""Authentication by token or session cookie. Every route needs one, unless it is listed as public here."""

import hashlib
import hmac
import logging
import math
import time
from base64 import b64decode
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import PlainTextResponse, RedirectResponse, Response
from pydantic import SecretStr
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from analyzers.input_checks import printable
from node.config.access import OIDC_CALLBACK, Role
from node.monitoring import REJECTED
from node.site import Site
from node.web.dependencies import DICOMWEB_ROOT

log = logging.getLogger(__name__)

HEALTH, METRICS, SIGN_IN, STATIC = "/healthz", "/metrics", "/sign-in", "/static/"
SIGNED_OUT = "signed-out"  # in the query of an action's page: the action was sent without a session
OIDC_START = "/sign-in/oidc"
PUBLIC_PATHS = frozenset({HEALTH, SIGN_IN, OIDC_START, OIDC_CALLBACK})  # and everything under STATIC
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
BASIC, BEARER = 'Basic realm="Parenchyma", charset="UTF-8"', 'Bearer realm="Parenchyma"'
SECURITY_HEADERS = {  # added to every response, unless its route sets them
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
FREE_ATTEMPTS = 20  # wrong tokens from one address, before it is throttled
SECONDS_PER_ATTEMPT = 10.0  # once it is
MAX_ADDRESSES = 10_000


def token_owner(tokens: Mapping[str, SecretStr], token: bytes, name: bytes | None = None) -> str | None:
    """Return the name of the token's owner. Every token is compared, so that timing reveals nothing."""
    owners = [
        owner
        for owner, secret in tokens.items()
        if _safe_equal(token, secret.get_secret_value()) & (name is None or _safe_equal(name, owner))
    ]
    return owners[0] if owners else None


def user_of_header(tokens: Mapping[str, SecretStr], authorization: str) -> str | None:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return token_owner(tokens, credentials.strip().encode("latin-1"))
    try:
        name, _, token = b64decode(credentials).partition(b":")
    except ValueError:
        return None
    return token_owner(tokens, token, name) if scheme.lower() == "basic" else None


def is_cross_site(headers: Headers) -> bool:
    """A browser sends its user's credentials with any site's request, but these headers name that site."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def client_address(request: Request) -> str:
    return printable(request.client.host[:64]) if request.client else ""


def record_wrong_token(request: Request, credentials: str) -> bool:
    """Count and log a failed login. Return whether the credentials differ from those recently tried."""
    REJECTED.inc()
    log.warning("Refused a wrong token from %r.", client_address(request))
    return bool(request.app.state.login_throttle.record_failure(client_address(request), credentials))


def wants_html(request: Request) -> bool:
    """Return whether a browser wants a console page. A program could mistake a page for success."""
    is_browser = "text/html" in request.headers.get("accept", "")
    is_page_request = request.method in SAFE_METHODS or "origin" in request.headers
    return is_browser and is_page_request and not _is_api_path(request)


def sign_in_url(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    next_url = f"{request.scope['path']}?{query}".rstrip("?")
    if request.method != "GET":
        is_action = request.scope["path"].startswith(("/studies/", "/resume"))
        next_url = f"{request.scope['path']}?{SIGNED_OUT}" if is_action else "/"
    return SIGN_IN if next_url == "/" else f"{SIGN_IN}?{urlencode({'next': next_url})}"


class AuthMiddleware:
    """Sets the scope's `user`, `role` and `session`, or refuses the request before its body is read."""

    def __init__(self, app: ASGIApp, site: Site) -> None:
        self._app, self._site = app, site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._authenticate(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _authenticate(self, request: Request) -> Response | None:
        """Return the response that refuses the request, or None to let it through."""
        if request.method not in SAFE_METHODS and is_cross_site(request.headers):
            return PlainTextResponse("Cross-site requests may not change anything.\n", 403)
        session = request.app.state.sessions.of(request) if _accepts_cookie(request) else None
        request.scope.update(session=session, user=session and session.user, role=session and session.role)
        if session or request.scope["path"] in PUBLIC_PATHS or request.scope["path"].startswith(STATIC):
            return None
        if wants_html(request):
            return RedirectResponse(sign_in_url(request), 303)
        return self._check_token(request) if "authorization" in request.headers else _challenge(request)

    def _check_token(self, request: Request) -> Response | None:
        if seconds := request.app.state.login_throttle.wait_seconds(client_address(request)):
            return PlainTextResponse("Too many wrong tokens.\n", 429, {"Retry-After": str(seconds)})
        web, authorization = self._site.config.web, request.headers["authorization"]
        assert web
        if user := user_of_header(web.secrets, authorization):
            request.scope.update(user=user, role=web.accounts[user].role)
            return None
        is_metrics = request.scope["path"] == METRICS
        if is_metrics and web.metrics_token and user_of_header({"metrics": web.metrics_token}, authorization):
            request.scope.update(user="metrics", role=Role.READ)
            return None
        record_wrong_token(request, authorization)
        return _challenge(request)


def _is_api_path(request: Request) -> bool:
    return bool(request.scope["path"].startswith((DICOMWEB_ROOT, METRICS, HEALTH)))


def _accepts_cookie(request: Request) -> bool:
    """A cookie allows any read, but a change only in the console and if the browser names the origin."""
    if request.method in SAFE_METHODS:
        return True
    has_origin = "sec-fetch-site" in request.headers or "origin" in request.headers
    return has_origin and not _is_api_path(request)


def _challenge(request: Request) -> Response:
    """Offer Basic only on API paths. In the console it would open the browser's password dialog."""
    response = PlainTextResponse("Send a token from web.tokens, as Bearer or as Basic with its name.\n", 401)
    for challenge in (BASIC, BEARER) if _is_api_path(request) else (BEARER,):
        response.headers.append("WWW-Authenticate", challenge)
    return response


def _safe_equal(given: bytes, expected: str) -> bool:
    """Compare in constant time. Hash first, because `compare_digest` can reveal its arguments' lengths."""
    return hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256(expected.encode()).digest())


@dataclass
class _FailedLogins:
    penalty_ends_at: float = 0.0
    digests: deque[bytes] = field(default_factory=lambda: deque(maxlen=FREE_ATTEMPTS))


class LoginThrottle:
    """Slows down token guessing by address. Use it only from the event loop's thread."""

    def __init__(self) -> None:
        self._by_address: dict[str, _FailedLogins] = {}

    def wait_seconds(self, address: str) -> int:
        """Return how long the address must wait. Until then, refuse even a correct token."""
        penalty_seconds = self._by_address.get(address, _FailedLogins()).penalty_ends_at - time.monotonic()
        return max(0, math.ceil(penalty_seconds - (FREE_ATTEMPTS - 1) * SECONDS_PER_ATTEMPT))

    def record_failure(self, address: str, credentials: str) -> bool:
        """Return whether the credentials are new. Repeats are free, so a stale client locks no one out."""
        failures = self._by_address[address] = self._by_address.pop(address, _FailedLogins())
        if len(self._by_address) > MAX_ADDRESSES:
            del self._by_address[next(iter(self._by_address))]
        digest = hashlib.sha256(credentials.encode()).digest()
        if digest in failures.digests:
            return False
        failures.digests.append(digest)
        failures.penalty_ends_at = max(failures.penalty_ends_at, time.monotonic()) + SECONDS_PER_ATTEMPT
        return True
