"""OpenID Connect's authorization code flow, through Authlib, with state, nonce and PKCE."""

import hashlib
from typing import TYPE_CHECKING, NamedTuple

from analyzers.input_checks import printable
from node.config.access import OidcSettings

if TYPE_CHECKING:
    from authlib.integrations.starlette_client import StarletteOAuth2App

TIMEOUT_SECONDS = 10.0
MAX_NAME_CHARACTERS = 128


class Person(NamedTuple):
    name: str  # it has a colon, which no token's name may, so the audit trail cannot confuse the two
    subject: str  # the provider's permanent identifier
    groups: list[str]


async def authorization_url(settings: OidcSettings, state: str, verifier: str) -> str:
    request = await _client(settings).create_authorization_url(
        settings.redirect_url, state=state, code_verifier=verifier, nonce=_nonce(verifier)
    )
    return str(request["url"])


async def identify(settings: OidcSettings, code: str, verifier: str) -> Person:
    """Exchange the code for an ID token, and check its signature, issuer, audience, expiry and nonce."""
    client = _client(settings)
    token = await client.fetch_access_token(settings.redirect_url, code=code, code_verifier=verifier)
    if not (claims := await client.parse_id_token(token, _nonce(verifier))):
        raise ValueError("The provider sent no ID token.")
    is_complete = settings.groups_claim in claims and "preferred_username" in claims
    if not is_complete and "userinfo_endpoint" in client.server_metadata:
        token["userinfo"] = claims  # Authlib then checks that both are about the same person
        claims.update(await client.userinfo(token=token))
    groups = claims.get(settings.groups_claim) or []
    name = claims.get("preferred_username") or claims.get("email") or claims["sub"]
    return Person(
        f"oidc:{printable(str(name))[:MAX_NAME_CHARACTERS]}",
        printable(str(claims["sub"])),
        list(map(str, groups if isinstance(groups, list) else [groups])),
    )


def _nonce(verifier: str) -> str:
    """The nonce is in URLs. It is a hash of the browser's secret, so that seeing it is of no use."""
    return hashlib.sha256(f"nonce {verifier}".encode()).hexdigest()


def _client(settings: OidcSettings) -> "StarletteOAuth2App":
    """A new client for each step follows a reload, and a change of the provider's keys."""
    from authlib.integrations.starlette_client import OAuth  # slow to import

    return OAuth().register(
        "provider",
        client_id=settings.client_id,
        client_secret=settings.client_secret.get_secret_value(),
        server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": " ".join(dict.fromkeys(("openid", *settings.scopes))),
            "code_challenge_method": "S256",
            "timeout": TIMEOUT_SECONDS,
            "verify": settings.tls.client_context(),
        },
    )
