"""What all routes share: paths, and FastAPI dependencies for the site, the user and the path's UIDs."""

from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from node.dicom_status import check_uid
from node.site import Site

DICOMWEB_ROOT = "/dicom-web"
STUDY = "/studies/{study}"
SERIES = STUDY + "/series/{series}"
INSTANCE = SERIES + "/instances/{instance}"
AUDIT_SECONDS = 600  # a user's repeated reads of the same thing are audited once in this time


class StalledError(Exception):
    """A request's body stopped arriving, or arrives too slowly."""


class PathUids(NamedTuple):
    study: str | None
    series: str | None
    instance: str | None


def url_of(request: Request, *uids: str) -> str:
    """Return the DICOMweb URL of a study, series or instance, given one, two or three UIDs."""
    steps = (f"/{level}/{uid}" for level, uid in zip(("studies", "series", "instances"), uids, strict=False))
    return f"{str(request.base_url).rstrip('/')}{DICOMWEB_ROOT}{''.join(steps)}"


async def _path_uids(request: Request) -> PathUids:
    uids = PathUids(*map(request.path_params.get, PathUids._fields))
    for uid in filter(None, uids):
        check_uid(uid)
    return uids


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


async def _user(request: Request) -> str:
    return str(request.user)


PathUidsDep = Annotated[PathUids, Depends(_path_uids)]
SiteDep = Annotated[Site, Depends(_site)]
UserDep = Annotated[str, Depends(_user)]  # a name from web.tokens, or from single sign-on
