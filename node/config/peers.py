"""The config file's `peers`: the systems that the node talks to, by DIMSE or by DICOMweb."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from node.config.tls import Tls
from node.config.values import AeTitle, Secret, Settings, Switch, is_single_host

ObjectKind = Literal["sr", "seg", "capture"]
OBJECT_KINDS: tuple[ObjectKind, ...] = get_args(ObjectKind)

_URL = re.compile(r"https?://(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?(/[!-~]*)?", re.A | re.I)


class _BasePeer(Settings):
    objects: tuple[ObjectKind, ...] = Field(
        OBJECT_KINDS, min_length=1, description="a list of any of sr, seg and capture"
    )
    tls: Tls | None = None

    def accepts_kind(self, kind: str) -> bool:
        """Withdrawal pages and rejection notes are sent whatever `objects` lists."""
        return kind in self.objects or kind not in OBJECT_KINDS

    @field_validator("tls", mode="before")
    @classmethod
    def _allow_true_or_false(cls, tls: object) -> object:
        if tls is None:  # a bare `tls:` must not silently mean no encryption
            raise ValueError("Write true or false, or give any of the keys certificate, key and trusted.")
        return {"true": {}, "false": None}.get(str(tls).lower(), tls)


class DimsePeer(_BasePeer):
    ae_title: AeTitle
    host: str | Annotated[tuple[str, ...], Field(min_length=1)] = Field(
        description="an IP address, a host name or a subnet, or a list of them"
    )
    port: int | None = Field(None, ge=1, le=65535, description="a port number from 1 to 65535")
    commitment: Switch = False

    @property
    def hosts(self) -> tuple[str, ...]:
        return (self.host,) if isinstance(self.host, str) else self.host

    @property
    def address(self) -> str:
        """The host that the node connects to: the first that is not a subnet."""
        return min(self.hosts, key=_is_subnet)

    @property
    def can_be_called(self) -> bool:
        return self.port is not None

    @property
    def location(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{self.ae_title} at {address}" + (f":{self.port}" if self.port else "")

    def allows_address(self, address: str) -> bool:
        """Say whether this peer may call from an IP address. Host names need DNS, so they are tried last."""
        caller = _parse_address(address)
        return any(
            caller in (ip_network(host) if _is_subnet(host) else _resolve(host))
            for host in sorted(self.hosts, key=_is_name)
        )

    @field_validator("host")
    @classmethod
    def _check_hosts(cls, hosts: str | tuple[str, ...]) -> str | tuple[str, ...]:
        for host in (hosts,) if isinstance(hosts, str) else hosts:
            if _is_subnet(host) and _is_name(host):
                raise ValueError("Give a subnet by its first address and its prefix, such as 192.0.2.0/24.")
            if not _is_subnet(host) and not is_single_host(host):
                raise ValueError("Give one IP address, host name or subnet, with no port, or a list of them.")
        return hosts

    @model_validator(mode="after")
    def _check_port(self) -> Self:
        if self.port and _is_subnet(self.address):
            raise ValueError("A subnet cannot be called. Add the peer's own address to the list under host.")
        if self.commitment and not self.port:
            raise ValueError("The node must call a peer to ask for commitment. Give this peer a port.")
        return self


class WebPeer(_BasePeer):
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

    # These are model validators because the error of a field validator shows the value, which may be secret.
    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if "@" in self.url or "?" in self.url or "#" in self.url:
            raise ValueError("Its url cannot contain @, ? or #. Give credentials under token, or username.")
        parts = _URL.fullmatch(self.url)
        if not parts or not 0 < int(parts["port"] or 1) <= 65535 or not _is_url_host(parts["host"]):
            raise ValueError("Its url must be a DICOMweb root, such as https://pacs.example.org/dicom-web.")
        if self.tls and not self.is_https:
            raise ValueError("It has tls, so its url must begin with https://.")
        return self

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.token and (self.username or self.password):
            raise ValueError("Give a token, or a username and a password, but not both.")
        if bool(self.username) != bool(self.password) or ":" in (self.username or ""):
            raise ValueError("Give both a username, with no colon in it, and a password.")
        if self.token and not re.fullmatch(r"[!-~]+", self.token.get_secret_value()):
            raise ValueError('Give the token alone, in ASCII, with no "Bearer" and no space.')
        is_exposed = not self.is_https and not _is_loopback(urlsplit(self.url).hostname or "")
        if (self.token or self.password) and is_exposed and not self.credentials_over_http:
            raise ValueError(
                "Its credentials would cross the network unencrypted. "
                "Use an https url, or set credentials_over_http to true."
            )
        return self


def _tag_of(peer: object) -> str:
    return "web" if isinstance(peer, WebPeer) or (isinstance(peer, dict) and "url" in peer) else "dimse"


Peer = Annotated[Annotated[DimsePeer, Tag("dimse")] | Annotated[WebPeer, Tag("web")], Discriminator(_tag_of)]


def cannot_be_looked_up(host: str) -> bool:
    return _is_name(host) and not _resolve(host)


def _resolve(host: str) -> list[IPv4Address | IPv6Address]:
    try:
        return [_parse_address(str(found[4][0])) for found in socket.getaddrinfo(host, None)]
    except OSError:
        return []


def _parse_address(address: str) -> IPv4Address | IPv6Address:
    """Drop any zone, and unwrap ::ffff:192.0.2.7, which is how an IPv6 listener sees an IPv4 caller."""
    parsed = ip_address(address.partition("%")[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed


def _is_subnet(host: str) -> bool:
    return "/" in host


def _is_name(host: str) -> bool:
    try:
        ip_network(host)
    except ValueError:
        return True
    return False


def _is_loopback(host: str) -> bool:
    return host == "localhost" if _is_name(host) else _parse_address(host).is_loopback


def _is_url_host(host: str) -> bool:
    """In a URL, an IPv6 address must be in brackets, and nothing else may be."""
    bare = host.strip("[]")
    return is_single_host(bare) and (":" in bare) == (bare != host)
