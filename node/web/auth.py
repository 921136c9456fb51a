"""Who is asking. A route is closed unless it is listed as open here."""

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
from node.monitoring import REJECTED
from node.site import Site
from node.web.dependencies import DICOMWEB_ROOT

log = logging.getLogger(__name__)

HEALTH, METRICS, SIGN_IN, STATIC = "/healthz", "/metrics", "/sign-in", "/static/"
OPEN_PATHS = frozenset({HEALTH, SIGN_IN})  # and all under STATIC
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
BASIC, BEARER = 'Basic realm="Parenchyma", charset="UTF-8"', 'Bearer realm="Parenchyma"'
PRIVATE = {  # on every answer, unless its route says otherwise
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def token_owner(tokens: Mapping[str, SecretStr], token: bytes, name: bytes | None = None) -> str | None:
    """Return whose token this is. The time taken tells nothing of any token or name."""
    holders = [
        holder
        for holder, secret in tokens.items()
        if _is_same(token, secret.get_secret_value()) & (name is None or _is_same(name, holder))
    ]
    return holders[0] if holders else None


def identify(tokens: Mapping[str, SecretStr], authorization: str) -> str | None:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return token_owner(tokens, credentials.strip().encode("latin-1"))
    try:
        name, _, token = b64decode(credentials).partition(b":")
    except ValueError:
        return None
    return token_owner(tokens, token, name) if scheme.lower() == "basic" else None


def is_cross_site(headers: Headers) -> bool:
    """A browser adds its user's credentials to any page's request, but says whose page it was."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def client_address(request: Request) -> str:
    return printable(request.client.host[:64]) if request.client else ""


def record_wrong_token(request: Request, guess: str) -> bool:
    """Say whether the guess is a new one."""
    REJECTED.inc()
    log.warning("Refused a wrong token from %r.", client_address(request))
    return bool(request.app.state.login_throttle.count(client_address(request), guess))


def wants_html(request: Request) -> bool:
    """A program with a mistyped URL must get an error, and not a page that it could take for success."""
    is_browser = "text/html" in request.headers.get("accept", "")
    is_own = request.method in SAFE_METHODS or "origin" in request.headers
    return is_browser and is_own and not _is_for_programs(request)


def sign_in_url(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    onward = f"{request.scope['path']}?{query}".rstrip("?") if request.method == "GET" else "/"
    return SIGN_IN if onward == "/" else f"{SIGN_IN}?{urlencode({'next': onward})}"


class AuthMiddleware:
    """Middleware that sets the scope's user and session, or refuses, before any of a body is read."""

    def __init__(self, app: ASGIApp, site: Site) -> None:
        self._app, self._site = app, site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_privately(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in PRIVATE.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_privately)

    def _refusal(self, request: Request) -> Response | None:
        if request.method not in SAFE_METHODS and is_cross_site(request.headers):
            return PlainTextResponse("A page of another site may change nothing here.\n", 403)
        session = request.app.state.sessions.of(request) if _takes_a_cookie(request) else None
        request.scope.update(session=session, user=session and session.user)
        if session or request.scope["path"] in OPEN_PATHS or request.scope["path"].startswith(STATIC):
            return None
        if wants_html(request):
            return RedirectResponse(sign_in_url(request), 303)
        return self._refusal_of_token(request) if "authorization" in request.headers else _challenge(request)

    def _refusal_of_token(self, request: Request) -> Response | None:
        if seconds := request.app.state.login_throttle.wait_seconds(client_address(request)):
            return PlainTextResponse("Too many wrong tokens.\n", 429, {"Retry-After": str(seconds)})
        web, authorization = self._site.config.web, request.headers["authorization"]
        request.scope["user"] = identify(web.tokens if web else {}, authorization)
        if web and web.metrics_token and request.scope["path"] == METRICS:
            request.scope["user"] = request.user or identify({"metrics": web.metrics_token}, authorization)
        if request.user is not None:
            return None
        record_wrong_token(request, authorization)
        return _challenge(request)


def _is_for_programs(request: Request) -> bool:
    return bool(request.scope["path"].startswith((DICOMWEB_ROOT, METRICS, HEALTH)))


def _takes_a_cookie(request: Request) -> bool:
    """It lets a viewer read. It changes things only in the console, and where the browser names the page."""
    if request.method in SAFE_METHODS:
        return True
    names_the_page = "sec-fetch-site" in request.headers or "origin" in request.headers
    return names_the_page and not _is_for_programs(request)


def _challenge(request: Request) -> Response:
    """Basic would have a browser ask for a password over the console."""
    response = PlainTextResponse("Give a token from web.tokens: Bearer, or Basic with its name.\n", 401)
    for challenge in (BASIC, BEARER) if _is_for_programs(request) else (BEARER,):
        response.headers.append("WWW-Authenticate", challenge)
    return response


def _is_same(given: bytes, wanted: str) -> bool:
    """Compare digests, since the comparison gives away a length."""
    return hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256(wanted.encode()).digest())


# MERGED: Slows the guessing of tokens, at the sign-in and in a header alike.


FREE_ATTEMPTS = 20
SECONDS_PER_ATTEMPT = 10.0  # once those are used up
MOST_ADDRESSES = 10_000


@dataclass
class _Guesser:
    forgiven_at: float = 0.0
    tried: deque[bytes] = field(default_factory=lambda: deque(maxlen=FREE_ATTEMPTS))


class LoginThrottle:
    """For the event loop's thread alone."""

    def __init__(self) -> None:
        self._by_address: dict[str, _Guesser] = {}

    def wait_seconds(self, address: str) -> int:
        """While this is over 0, not even a right token may be told from a wrong one."""
        owed_seconds = self._by_address.get(address, _Guesser()).forgiven_at - time.monotonic()
        return max(0, math.ceil(owed_seconds - (FREE_ATTEMPTS - 1) * SECONDS_PER_ATTEMPT))

    def count(self, address: str, guess: str) -> bool:
        """Say whether it is new. A client that repeats an old token locks none of its neighbours out."""
        guesser = self._by_address[address] = self._by_address.pop(address, _Guesser())
        if len(self._by_address) > MOST_ADDRESSES:
            del self._by_address[next(iter(self._by_address))]
        digest = hashlib.sha256(guess.encode()).digest()
        if digest in guesser.tried:
            return False
        guesser.tried.append(digest)
        guesser.forgiven_at = max(guesser.forgiven_at, time.monotonic()) + SECONDS_PER_ATTEMPT
        return True
