"""The FastAPI application: all routes, behind one authentication middleware."""

import logging

from anyio import CapacityLimiter
from fastapi import Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse, Response
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from analyzers.dicom.stored_files import DamagedFileError, FileGoneError
from node.errors import InvalidUidError
from node.intake.receiving import Intake
from node.site import Site
from node.web.auth import HEALTH, METRICS, AuthMiddleware, LoginThrottle, wants_html
from node.web.console import router as console
from node.web.console.pages import error_page
from node.web.dependencies import DICOMWEB_ROOT, StalledError
from node.web.dicomweb import qido, stow, wado
from node.web.dicomweb.accept import NotAcceptableError
from node.web.dicomweb.qido import QueryError
from node.web.monitoring import HealthCheck, health, metrics
from node.web.roles import check_role
from node.web.sessions import Sessions

log = logging.getLogger(__name__)

ERROR_STATUSES = {
    QueryError: 400,
    InvalidUidError: 400,
    NotAcceptableError: 406,
    StalledError: 408,
    ClientDisconnect: 400,
    FileGoneError: 410,
    DamagedFileError: 500,
}


def create_app(site: Site, intake: Intake) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(check_role)])
    app.state.site, app.state.intake = site, intake
    app.state.uploads = CapacityLimiter(site.config.limits.associations)
    app.state.sessions, app.state.login_throttle = Sessions(site), LoginThrottle()
    app.add_middleware(AuthMiddleware, site=site)
    for error in (HTTPException, OperationalError, *ERROR_STATUSES):
        app.add_exception_handler(error, _error_response)
    app.state.health = HealthCheck(site, intake)
    app.add_api_route(HEALTH, health, methods=["GET", "HEAD"], include_in_schema=False)
    app.add_api_route(METRICS, metrics)
    for service in (stow, qido, wado):
        app.include_router(service.router, prefix=DICOMWEB_ROOT)
    app.include_router(console)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    status, message = _status_and_message(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if wants_html(request) and not headers:
        return error_page(request, status, message)
    return PlainTextResponse(f"{message}\n", status, headers)


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, OperationalError):
        log.error("A web request was refused, since the ledger cannot be used: %s.", error.orig)
        return 503, "The ledger cannot be used, so nothing can be audited or shown."
    if isinstance(error, DamagedFileError):
        log.error("%s", error)
    return ERROR_STATUSES[type(error)], str(error)
