"""Where a peer is: an IP address, a host name or a subnet."""

import ipaddress
import re
import socket
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Discriminator, Field, Tag, TypeAdapter, ValidationError, field_validator, model_validator

from node.config.tls import Tls
from node.config.values import AeTitle, Host, Secret, Settings, Switch

_HOST = TypeAdapter(Host)


def is_subnet(host: str) -> bool:
    return "/" in host


def is_name(host: str) -> bool:
    try:
        ipaddress.ip_network(host)
    except ValueError:
        return True
    return False


def is_one_machine(host: str) -> bool:
    try:
        _HOST.validate_python(host)
    except ValidationError:
        return False
    return True


def is_this_machine(host: str) -> bool:
    return host == "localhost" if is_name(host) else _plain(host).is_loopback


def _check_peer_host(host: str) -> None:
    if is_subnet(host) and is_name(host):
        raise ValueError("Give a subnet by its first address and its prefix, such as 192.0.2.0/24.")
    if not is_subnet(host) and not is_one_machine(host):
        raise ValueError("Give one IP address, host name or subnet, with no port, or a list of them.")


def _host_includes(host: str, address: str) -> bool:
    caller = _plain(address)
    if is_subnet(host):
        return caller in ipaddress.ip_network(host)
    try:
        return any(_plain(str(found[4][0])) == caller for found in socket.getaddrinfo(host, None))
    except OSError:
        return False


def cannot_be_looked_up(host: str) -> bool:
    try:
        return is_name(host) and not socket.getaddrinfo(host, None)
    except OSError:
        return True


def _plain(address: str) -> IPv4Address | IPv6Address:
    """A listener on every IPv6 address sees an IPv4 caller as ::ffff:192.0.2.7."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed


# MERGED: The systems that the node talks to: by DIMSE, or at a DICOMweb URL.


ObjectKind = Literal["sr", "seg", "capture"]
OBJECT_KINDS: tuple[ObjectKind, ...] = get_args(ObjectKind)

_URL = re.compile(r"https?://(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?(/[!-~]*)?", re.A | re.I)


class _Peer(Settings):
    objects: tuple[ObjectKind, ...] = Field(
        OBJECT_KINDS, min_length=1, description="a list of any of sr, seg and capture"
    )
    tls: Tls | None = None

    def accepts_kind(self, kind: str) -> bool:
        """A notice that takes a result back is of none of the kinds that a peer can decline."""
        return kind in self.objects or kind not in OBJECT_KINDS

    @field_validator("tls", mode="before")
    @classmethod
    def _as_a_switch(cls, tls: object) -> object:
        if tls is None:  # a bare `tls:` must not mean plain text
            raise ValueError("Write true or false, or give any of the keys certificate, key and trusted.")
        return {"true": {}, "false": None}.get(str(tls).lower(), tls)


class DimsePeer(_Peer):
    ae_title: AeTitle
    host: str | Annotated[tuple[str, ...], Field(min_length=1)] = Field(
        description="an IP address, a host name or a subnet, or a list of them"
    )
    port: int | None = Field(None, ge=1, le=65535, description="a port number from 1 to 65535")
    commitment: Switch = False

    @property
    def hosts(self) -> tuple[str, ...]:
        return _listed(self.host)

    @property
    def address(self) -> str:
        """Where to call it: the first of its hosts that is no subnet."""
        return min(self.hosts, key=is_subnet)

    @property
    def can_be_called(self) -> bool:
        return self.port is not None

    @property
    def location(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{self.ae_title} at {address}" + (f":{self.port}" if self.port else "")

    def allows_address(self, address: str) -> bool:
        """Say whether a call from this IP address may be this peer's. Names are looked up last."""
        return any(_host_includes(host, address) for host in sorted(self.hosts, key=is_name))

    @field_validator("host")
    @classmethod
    def _well_formed(cls, host: str | tuple[str, ...]) -> str | tuple[str, ...]:
        for one in _listed(host):
            _check_peer_host(one)
        return host

    @model_validator(mode="after")
    def _callable_if_it_must_be(self) -> Self:
        if self.port and is_subnet(self.address):
            raise ValueError("A subnet cannot be called. List the address to call before it, under host.")
        if self.commitment and not self.port:
            raise ValueError("Storage commitment is asked of a destination. Give this peer a port.")
        return self


class WebPeer(_Peer):
    url: str = Field(description="a DICOMweb root, such as https://pacs.example.org/dicom-web")
    token: Secret | None = None
    username: str | None = Field(None, description="a user name")
    password: Secret | None = None
    credentials_over_http: Switch = False

    @property
    def can_be_called(self) -> bool:
        return True

    @property
    def location(self) -> str:
        return self.url

    @property
    def is_https(self) -> bool:
        return urlsplit(self.url).scheme == "https"

    # These check the whole peer, since a mistake in one field would be shown with its value.

    @model_validator(mode="after")
    def _plain_url(self) -> Self:
        if "@" in self.url or "?" in self.url or "#" in self.url:
            raise ValueError("Its url may hold no @, ? or #. Give credentials under token, or username.")
        parts = _URL.fullmatch(self.url)
        if not parts or not 0 < int(parts["port"] or 1) <= 65535 or not _names_a_machine(parts["host"]):
            raise ValueError("Its url must be a DICOMweb root, such as https://pacs.example.org/dicom-web.")
        if self.tls and not self.is_https:
            raise ValueError("It has tls, so its url must begin with https://.")
        return self

    @model_validator(mode="after")
    def _safe_credentials(self) -> Self:
        if self.token and (self.username or self.password):
            raise ValueError("Give a token, or a username and a password, but not both.")
        if bool(self.username) != bool(self.password) or ":" in (self.username or ""):
            raise ValueError("Give both a username, with no colon in it, and a password.")
        if self.token and not re.fullmatch(r"[!-~]+", self.token.get_secret_value()):
            raise ValueError('Give the token alone, in ASCII, with no "Bearer" and no space.')
        is_exposed = not self.is_https and not is_this_machine(urlsplit(self.url).hostname or "")
        if (self.token or self.password) and is_exposed and not self.credentials_over_http:
            raise ValueError(
                "Its credentials would cross the network unencrypted. "
                "Use an https url, or set credentials_over_http to true."
            )
        return self


def _listed(host: str | tuple[str, ...]) -> tuple[str, ...]:
    return (host,) if isinstance(host, str) else host


def _names_a_machine(url_host: str) -> bool:
    bare = url_host.strip("[]")
    return is_one_machine(bare) and (":" in bare) == (bare != url_host)


def _kind(peer: object) -> str:
    return "web" if isinstance(peer, WebPeer) or (isinstance(peer, dict) and "url" in peer) else "dimse"


Peer = Annotated[Annotated[DimsePeer, Tag("dimse")] | Annotated[WebPeer, Tag("web")], Discriminator(_kind)]
