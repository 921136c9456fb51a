"""Who may use the web port: the roles, and the tokens and single sign-on groups that have them."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from node.config.tls import Tls
from node.config.values import Secret, Settings

OIDC_CALLBACK = "/sign-in/oidc/callback"
_HTTPS_OR_LOOPBACK = (
    r"(https://(\[[0-9a-fA-F:.]+\]|[\w.-]+)|http://(localhost|127\.0\.0\.1|\[::1\]))(:\d{1,5})?"
)


class Role(StrEnum):
    STORE = "store"
    READ = "read"
    OPERATE = "operate"
    ADMIN = "admin"

    def includes(self, needed: "Role") -> bool:
        """`store` and `read` are separate, so that a scanner cannot read and a viewer cannot store."""
        return self in (needed, Role.ADMIN) or (self is Role.OPERATE and needed is not Role.ADMIN)


class Token(Settings):
    token: Secret
    role: Role = Field(description="the role store, read, operate or admin")


TokenSetting = Annotated[
    Annotated[Secret, Tag("bare")] | Annotated[Token, Tag("with_role")],
    Discriminator(lambda value: "with_role" if isinstance(value, dict | Token) else "bare"),
]


class OidcSettings(Settings):
    issuer: str = Field(description="the provider's issuer, such as https://login.example.org/realms/staff")
    client_id: str = Field(min_length=1, description="the ID that the provider gave this node")
    client_secret: Secret
    console_url: str = Field(description="the console's address, such as https://parenchyma.example.org")
    roles: dict[str, Literal["read", "operate", "admin"]] = Field(
        min_length=1, description="groups, each with read, operate or admin, such as {radiologists: operate}"
    )
    groups_claim: str = Field("groups", description="the name of a claim")
    scopes: tuple[str, ...] = Field(("profile", "email"), description="a list, such as [profile, groups]")
    tls: Tls = Tls()

    @property
    def redirect_url(self) -> str:
        return self.console_url.rstrip("/") + OIDC_CALLBACK

    @property
    def is_https(self) -> bool:
        return self.console_url.startswith("https:")

    def role_of(self, groups: Iterable[str]) -> Role | None:
        """Return the highest role that any of the groups has."""
        roles = [Role(self.roles[group]) for group in groups if group in self.roles]
        return max(roles, key=list(Role).index, default=None)

    @field_validator("issuer")
    @classmethod
    def _check_issuer(cls, url: str) -> str:
        if not re.fullmatch(_HTTPS_OR_LOOPBACK + r"(/[^\s?#]*)?", url) or "/.well-known/" in url:
            raise ValueError("Give the provider's https URL, without /.well-known/openid-configuration.")
        return url

    @field_validator("console_url")
    @classmethod
    def _check_console_url(cls, url: str) -> str:
        if not re.fullmatch(_HTTPS_OR_LOOPBACK + "/?", url):
            raise ValueError("Give the https URL that browsers open the console at, with no path.")
        return url
