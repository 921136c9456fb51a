"""Each route declares the role that it needs. A route that declares none is refused to everyone."""

import logging
from collections.abc import Callable
from typing import TypeVar

from fastapi import HTTPException, Request

from node.config.access import Role

log = logging.getLogger(__name__)

Endpoint = TypeVar("Endpoint", bound=Callable[..., object])

PUBLIC = None
DECLARED: dict[object, Role | None] = {}  # by route function


def requires(role: Role | None) -> Callable[[Endpoint], Endpoint]:
    """Declare a route's role. A `PUBLIC` route's path must also be in `auth.PUBLIC_PATHS`."""

    def declare(endpoint: Endpoint) -> Endpoint:
        DECLARED[endpoint] = role
        return endpoint

    return declare


def may(request: Request, needed: Role | str) -> bool:
    role: Role | None = request.scope.get("role")
    return role is not None and role.includes(Role(needed))


def require(request: Request, needed: Role) -> None:
    if not may(request, needed):
        role = request.scope.get("role")
        log.warning("Refused a request from %s, whose role is %s: it needs %s.", request.user, role, needed)
        raise HTTPException(403, f"This needs the role {needed}, and yours is {role}.")


async def check_role(request: Request) -> None:
    """Run before every route and its other dependencies, so that a refusal reveals nothing about a study."""
    endpoint = request.scope["route"].endpoint
    if endpoint not in DECLARED:
        raise HTTPException(403, "This route declares no role, so nobody may use it.")
    if needed := DECLARED[endpoint]:
        require(request, needed)
