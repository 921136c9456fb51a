"""The HTTP server: uvicorn in a thread, with limits on connections and time, and TLS that can be reloaded."""

import asyncio
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from node.config import Config
from node.config.sections import WebSettings
from node.config.tls import explain_caller_failure
from node.errors import StartError
from node.intake.receiving import Intake
from node.monitoring import REJECTED
from node.site import Site
from node.web.app import create_app
from node.web.dependencies import StalledError

log = logging.getLogger(__name__)

MIN_BYTES_PER_SECOND = 1000
GRACE_SECONDS = 1.0  # at shutdown, for responses in progress
NEVER_SECONDS = 10**9


class _Connection:
    """One client's socket. It has `limits.idle_seconds` for its handshake and for each request's headers."""

    idle_since: float
    _timer: asyncio.TimerHandle

    def __init__(self, caller: socket.socket, site: Site) -> None:
        self._socket, self._site = caller, site
        self._transport: asyncio.Transport | None = None
        self._is_dropped = False
        self._requests: dict[int, Scope] = {}
        self._start_idle_timer()

    @property
    def idle_seconds(self) -> float:
        return self._site.config.limits.idle_seconds

    @property
    def is_open(self) -> bool:
        return not self._is_dropped and self._socket.fileno() >= 0

    @property
    def is_evictable(self) -> bool:
        """Return whether no authenticated request is in progress."""
        return not any(scope.get("user") for scope in self._requests.values())

    async def open(self, protocol: asyncio.Protocol, tls: ssl.SSLContext | None) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.connect_accepted_socket(lambda: protocol, self._socket, ssl=tls)

    def drop(self) -> None:
        self._timer.cancel()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also ends a TLS handshake in progress
        if self._transport and self.is_open:
            self._transport.abort()
        self._is_dropped = True

    @contextmanager
    def busy(self, scope: Scope) -> Iterator[None]:
        self._requests[id(scope)] = scope  # the next request may begin before this one is cleaned up
        self._timer.cancel()
        try:
            yield
        finally:
            del self._requests[id(scope)]
            if not self._requests:
                self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        self.idle_since = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(self.idle_seconds, self.drop)


async def _call_with_timeouts(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Serve one request. Waiting for its body spends a time budget, and received bytes refill it."""
    connection: _Connection = scope["state"]["connection"]
    budget_seconds, has_more = connection.idle_seconds, True

    async def timed_receive() -> Message:
        nonlocal budget_seconds, has_more
        started = time.monotonic()
        try:
            async with asyncio.timeout(budget_seconds if has_more else None):
                message = await receive()
        except TimeoutError:
            raise StalledError("The body stalled for limits.idle_seconds, or was too slow.") from None
        earned_seconds = len(message.get("body", b"")) / MIN_BYTES_PER_SECOND - (time.monotonic() - started)
        budget_seconds = min(budget_seconds + earned_seconds, connection.idle_seconds)
        has_more = message.get("more_body", False)
        return message

    async def timed_send(message: Message) -> None:
        timer = asyncio.get_running_loop().call_later(connection.idle_seconds, connection.drop)
        try:
            await send(message)
        finally:
            timer.cancel()

    with connection.busy(scope):
        await app(scope, timed_receive, timed_send)


@contextmanager
def serving(site: Site, intake: Intake) -> Iterator[int]:
    """Serve `site.config.web` for the length of the block and yield the port, or raise `StartError`."""
    with _listen(_web_config(site.config)) as listener:
        server = _Server(site, intake, listener)
        thread = threading.Thread(target=server.run, name="web", daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def _listen(web: WebSettings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(web.host, web.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise StartError(
            f"The web server cannot listen on {web.host}:{web.port} ({cause}). Change web.host or web.port."
        ) from error
    listener.setblocking(False)
    return listener


class _Server(uvicorn.Server):
    """Replaces uvicorn's accept loop, which reads certificates once and never drops a silent client.

    This relies on uvicorn's internals: `Server.startup`, `on_tick`, `shutdown` and `server_state.tasks`, and
    the constructor of `H11Protocol`. They were tested with 0.58, and pyproject.toml caps the version.
    """

    def __init__(self, site: Site, intake: Intake, listener: socket.socket) -> None:
        self._app = create_app(site, intake)
        config = uvicorn.Config(
            partial(_call_with_timeouts, self._app),
            interface="asgi3",
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=NEVER_SECONDS,  # _Connection has its own idle timer
        )
        super().__init__(config)
        # URLs can name patients, and despite access_log=False uvicorn logs them if a handler is added.
        logging.getLogger("uvicorn.access").disabled = True
        self._site, self._listener = site, listener
        self._connections: list[_Connection] = []
        self._handshakes: set[asyncio.Task[None]] = set()
        self._tls_config, self._tls = site.config, _tls_context(site.config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = asyncio.create_task(self._accept())

    async def on_tick(self, counter: int) -> bool:
        self._app.state.sessions.follow_reload()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=GRACE_SECONDS)
        for connection in self._connections:
            connection.drop()
        await asyncio.gather(*self.server_state.tasks, *self._handshakes)
        await super().shutdown()

    async def _accept(self) -> None:
        while True:
            try:
                caller, (address, *_) = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:  # such as too many open files
                log.warning("The web server cannot accept a connection: %s.", error.strerror)
                await asyncio.sleep(1)
            else:
                self._admit(caller, address)
                await asyncio.sleep(0)

    def _admit(self, caller: socket.socket, address: str) -> None:
        if not self._make_room(_web_config(self._site.config).connections):
            log.warning("Closed the connection from %s: web.connections is reached.", address)
            caller.close()
            return
        self._connections.append(connection := _Connection(caller, self._site))
        handshake = asyncio.create_task(self._open(connection, address))
        self._handshakes.add(handshake)
        handshake.add_done_callback(self._handshakes.discard)

    def _make_room(self, limit: int) -> bool:
        """At the limit, drop an idle or unauthenticated connection, so that those cannot lock users out."""
        for ended in [connection for connection in self._connections if not connection.is_open]:
            ended.drop()  # cancels its timer
            self._connections.remove(ended)
        if len(self._connections) < limit:
            return True
        evictable = [connection for connection in self._connections if connection.is_evictable]
        if evictable:
            min(evictable, key=lambda connection: connection.idle_since).drop()
        return bool(evictable)

    async def _open(self, connection: _Connection, address: str) -> None:
        protocol = H11Protocol(self.config, self.server_state, {"connection": connection})
        try:
            await connection.open(protocol, self._current_tls())
        except ssl.SSLError as error:
            REJECTED.inc()
            log.warning("Rejected a caller at %s on the web port. %s", address, explain_caller_failure(error))
            connection.drop()
        except OSError:  # typical of a port scan or a load balancer's check
            connection.drop()

    def _current_tls(self) -> ssl.SSLContext | None:
        """Read the certificates again if the config has been reloaded."""
        if (config := self._site.config) is not self._tls_config:
            try:
                self._tls_config, self._tls = config, _tls_context(config)
            except OSError:
                log.error("The files of web.tls cannot be loaded.")
                raise
        return self._tls


def _web_config(config: Config) -> WebSettings:
    assert config.web  # a reload cannot remove it
    return config.web


def _tls_context(config: Config) -> ssl.SSLContext | None:
    tls = _web_config(config).tls
    return tls.server_context() if tls else None
