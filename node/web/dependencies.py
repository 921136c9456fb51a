"""The URLs of studies, series and instances."""

from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from node.intake.receiving import check_uid
from node.site import Site

DICOMWEB_ROOT = "/dicom-web"
STUDY = "/studies/{study}"
SERIES = STUDY + "/series/{series}"
INSTANCE = SERIES + "/instances/{instance}"


class PathUids(NamedTuple):
    """The UIDs in a request's path."""

    study: str | None
    series: str | None
    instance: str | None


def url_of(request: Request, *uids: str) -> str:
    """Take the UID of a study, then that of its series, then that of its instance, as far as wanted."""
    steps = (f"/{level}/{uid}" for level, uid in zip(("studies", "series", "instances"), uids, strict=False))
    return f"{str(request.base_url).rstrip('/')}{DICOMWEB_ROOT}{''.join(steps)}"


async def _target(request: Request) -> PathUids:
    target = PathUids(*map(request.path_params.get, PathUids._fields))
    for uid in filter(None, target):
        check_uid(uid)
    return target


PathUidsDep = Annotated[PathUids, Depends(_target)]


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


async def _user(request: Request) -> str:
    return str(request.user)


SiteDep = Annotated[Site, Depends(_site)]


UserDep = Annotated[str, Depends(_user)]  # a name from web.tokens


class StalledError(Exception):
    """A request's body stopped coming, or only trickles."""
