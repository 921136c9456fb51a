"""How long a caller may keep the web port waiting."""

import asyncio
import logging
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from node.config import Config
from node.config.sections import WebSettings
from node.errors import StartError
from node.intake.receiving import Intake
from node.monitoring import REJECTED
from node.site import Site
from node.web.app import create_app
from node.web.dependencies import StalledError

SLOWEST_BYTES_PER_SECOND = 1000


class Connection:
    """Between requests, it has `limits.idle_seconds` for any handshake and all of the next one's headers."""

    idle_since: float
    _timer: asyncio.TimerHandle

    def __init__(self, caller: socket.socket, site: Site) -> None:
        self._socket, self._site = caller, site
        self._transport: asyncio.Transport | None = None
        self._is_dropped = False
        self._requests: dict[int, Scope] = {}
        self._begin_idling()

    @property
    def idle_seconds(self) -> float:
        return self._site.config.limits.idle_seconds

    @property
    def is_open(self) -> bool:
        return not self._is_dropped and self._socket.fileno() >= 0

    @property
    def gives_way(self) -> bool:
        """Only a request with a token or a session holds its place."""
        return not any(scope.get("user") for scope in self._requests.values())

    async def open(self, protocol: asyncio.Protocol, tls: ssl.SSLContext | None) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.connect_accepted_socket(lambda: protocol, self._socket, ssl=tls)

    def drop(self) -> None:
        self._timer.cancel()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which also ends a handshake
        if self._transport and self.is_open:
            self._transport.abort()
        self._is_dropped = True

    @contextmanager
    def busy(self, scope: Scope) -> Iterator[None]:
        self._requests[id(scope)] = scope  # the next may begin while the last is tidied away
        self._timer.cancel()
        try:
            yield
        finally:
            del self._requests[id(scope)]
            if not self._requests:
                self._begin_idling()

    def _begin_idling(self) -> None:
        self.idle_since = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(self.idle_seconds, self.drop)


class _Exchange:
    """One request. Waiting for its body uses up patience, and bytes earn it back."""

    def __init__(self, connection: Connection, receive: Receive, send: Send) -> None:
        self._connection, self._receive, self._send = connection, receive, send
        self._patience_seconds = connection.idle_seconds
        self._has_more = True

    async def receive(self) -> Message:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._patience_seconds if self._has_more else None):
                message = await self._receive()
        except TimeoutError:
            raise StalledError("The body stalled for limits.idle_seconds, or comes too slowly.") from None
        earned_seconds = len(message.get("body", b"")) / SLOWEST_BYTES_PER_SECOND - (time.monotonic() - began)
        self._patience_seconds = min(self._patience_seconds + earned_seconds, self._connection.idle_seconds)
        self._has_more = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        timer = asyncio.get_running_loop().call_later(self._connection.idle_seconds, self._connection.drop)
        try:
            await self._send(message)
        finally:
            timer.cancel()


def paced(app: ASGIApp) -> ASGIApp:
    """Hold each request to the time limits of its connection."""

    async def paced_app(scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        exchange = _Exchange(connection, receive, send)
        with connection.busy(scope):
            await app(scope, exchange.receive, exchange.send)

    return paced_app


# MERGED: The web port: uvicorn in a thread, behind an accept loop that bounds connections and renews TLS.


log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0  # at shutdown, for an answer that is on its way
NEVER_SECONDS = 10**9


@contextmanager
def serving(site: Site, intake: Intake) -> Iterator[int]:
    """Serve `site.config.web` for the length of the block and yield the port, or raise `StartError`."""
    with _listen(_web(site.config)) as listener:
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
        cause = (error.strerror or "").partition(" (")[0]
        raise StartError(
            f"The web port cannot listen on {web.host}:{web.port} ({cause}). Change web.host or web.port."
        ) from error
    listener.setblocking(False)
    return listener


class _Server(uvicorn.Server):
    """uvicorn's own accept loop reads certificates once, and lets a silent caller stay for ever."""

    def __init__(self, site: Site, intake: Intake, listener: socket.socket) -> None:
        self._app = create_app(site, intake)
        config = uvicorn.Config(
            paced(self._app),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=NEVER_SECONDS,  # a Connection keeps the time
        )
        super().__init__(config)
        # A query names patients, and uvicorn logs it after all if anything adds a handler.
        logging.getLogger("uvicorn.access").disabled = True
        self._site, self._listener = site, listener
        self._connections: list[Connection] = []
        self._openings: set[asyncio.Task[None]] = set()
        self._tls_of, self._tls = site.config, _context(site.config)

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
        await asyncio.gather(*self.server_state.tasks, *self._openings)
        await super().shutdown()

    async def _accept(self) -> None:
        while True:
            try:
                caller, (address, *_) = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:  # such as too many open files
                log.warning("The web port cannot take a connection: %s.", error.strerror)
                await asyncio.sleep(1)
            else:
                self._admit(caller, address)
                await asyncio.sleep(0)

    def _admit(self, caller: socket.socket, address: str) -> None:
        if not self._make_room(_web(self._site.config).connections):
            log.warning("Hung up on %s: web.connections is reached.", address)
            caller.close()
            return
        self._connections.append(connection := Connection(caller, self._site))
        opening = asyncio.create_task(self._open(connection, address))
        self._openings.add(opening)
        opening.add_done_callback(self._openings.discard)

    def _make_room(self, limit: int) -> bool:
        """Callers that are idle or unknown give way, so that they cannot keep the others out."""
        for ended in [connection for connection in self._connections if not connection.is_open]:
            ended.drop()  # which frees its timer
            self._connections.remove(ended)
        if len(self._connections) < limit:
            return True
        idle = [connection for connection in self._connections if connection.gives_way]
        if idle:
            min(idle, key=lambda connection: connection.idle_since).drop()
        return bool(idle)

    async def _open(self, connection: Connection, address: str) -> None:
        protocol = H11Protocol(self.config, self.server_state, {"connection": connection})
        try:
            await connection.open(protocol, self._current_tls())
        except ssl.SSLError as error:
            REJECTED.inc()
            log.warning("The TLS handshake with %s failed on the web port: %s.", address, error.reason)
            connection.drop()
        except OSError:  # a port probe
            connection.drop()

    def _current_tls(self) -> ssl.SSLContext | None:
        """A reload makes new settings, and so has the files read again."""
        if (config := self._site.config) is not self._tls_of:
            try:
                self._tls_of, self._tls = config, _context(config)
            except OSError:
                log.error("The files of web.tls have become unusable since the reload.")
                raise
        return self._tls


def _web(config: Config) -> WebSettings:
    assert config.web  # a reload cannot take it away
    return config.web


def _context(config: Config) -> ssl.SSLContext | None:
    tls = _web(config).tls
    return tls.server_context() if tls else None
