"""The sessions of signed-in browsers. They are kept in memory, so a restart signs everyone out."""

import re
import threading
import time
from dataclasses import dataclass, field
from secrets import token_urlsafe
from typing import Any

from fastapi import Request
from fastapi.responses import Response

from node.config.access import OidcSettings, Role, Token
from node.site import Site

MAX_SESSIONS = 1000
MAX_VALUES_PER_SESSION = 1000


@dataclass
class Session:
    user: str
    role: Role
    grant: Token | OidcSettings  # the setting that allowed the sign-in, as it was then
    ends_at: float
    _values: dict[tuple[str, ...], Any] = field(default_factory=dict, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def put(self, *key: str, note: object) -> None:
        """Save a value that must not go in a URL. At the limit, the least recently used is dropped."""
        with self._lock:
            self._values.pop(key, None)
            self._values[key] = note
            if len(self._values) > MAX_VALUES_PER_SESSION:
                del self._values[next(iter(self._values))]

    def get(self, *key: str) -> Any:
        with self._lock:
            if key in self._values:
                self._values[key] = self._values.pop(key)
            return self._values.get(key)

    def pop(self, *key: str) -> Any:
        with self._lock:
            return self._values.pop(key, None)


class Sessions:
    """Use it only from the event loop's thread."""

    def __init__(self, site: Site) -> None:
        self._site, self._config = site, site.config
        self._open: dict[str, Session] = {}

    def of(self, request: Request) -> Session | None:
        self.follow_reload()
        session = self._open.get(request.cookies.get(_cookie_name(request), ""))
        return session if session and time.time() < session.ends_at and self._is_granted(session) else None

    def follow_reload(self) -> None:
        """End the sessions whose grant has changed, so that restoring it does not revive them."""
        if (config := self._site.config) is not self._config:
            self._config = config
            self._open = {key: each for key, each in self._open.items() if self._is_granted(each)}

    def _is_granted(self, session: Session) -> bool:
        web = self._config.web
        return web is not None and session.grant in (web.accounts.get(session.user), web.oidc)

    def begin(
        self, request: Request, response: Response, user: str, role: Role, grant: Token | OidcSettings
    ) -> None:
        self._open.pop(request.cookies.get(_cookie_name(request), ""), None)
        if len(self._open) >= MAX_SESSIONS:
            del self._open[next(iter(self._open))]
        assert self._config.web
        key, seconds = token_urlsafe(32), self._config.web.session_hours * 3600
        self._open[key] = Session(user, role, grant, time.time() + seconds)
        is_secure = grant.is_https if isinstance(grant, OidcSettings) else _is_https(request)
        # Without an expiry, the cookie is deleted when the browser closes. Lax lets a RIS link to a study.
        response.set_cookie(_cookie_name(request), key, secure=is_secure, httponly=True, samesite="lax")

    def end(self, request: Request, response: Response) -> None:
        self._open.pop(request.cookies.get(_cookie_name(request), ""), None)
        response.delete_cookie(_cookie_name(request), secure=_is_https(request), httponly=True)


def _cookie_name(request: Request) -> str:
    """Include the port. Browsers share cookies between ports, so two nodes on one host would clash."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("host", ""))
    return f"parenchyma-{port[1]}" if port else "parenchyma"


def _is_https(request: Request) -> bool:
    """The Origin header shows HTTPS even behind a proxy that ends TLS and does not say so."""
    return request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https://")
