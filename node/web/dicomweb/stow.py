"""STOW-RS (PS3.18 10.5). Each part goes to intake as it arrives, and is acknowledged only once stored."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import chain
from xml.etree.ElementTree import Element, SubElement, tostring

from anyio import CapacityLimiter, from_thread, to_thread
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import Response
from pydicom.datadict import keyword_for_tag
from starlette.requests import ClientDisconnect

from analyzers.dicom.part10 import VALUE_ERRORS, Part10File
from analyzers.input_checks import printable
from node.config.access import Role
from node.dicom_status import CANNOT_UNDERSTAND, OUT_OF_RESOURCES, PROCESSING_FAILURE, REFUSALS
from node.dicomweb.multipart import DICOM, DICOM_JSON, MULTIPART, MediaType, MultipartError, read_parts
from node.errors import RefusedError, WrongStudyError
from node.intake.receiving import Intake, Origin
from node.web.dependencies import STUDY, PathUidsDep, SiteDep, StalledError, UserDep, url_of
from node.web.dicomweb import dicom_json
from node.web.dicomweb.accept import AcceptDep, choose_media_type
from node.web.dicomweb.dicom_json import Attributes
from node.web.roles import requires

log = logging.getLogger(__name__)

RESPONSE_TYPES = (DICOM_JSON, "application/dicom+xml")
FAILURE_REASONS = REFUSALS | {WrongStudyError: 0xC409}
MAX_PARTS = 20_000
META_BYTES = 2048  # enough for the file meta information
SKIP_SECONDS = 3.0  # allowed for discarding the rest of a refused object, in order to reach the next

_STORED = "ReferencedSOPSequence"
_NAMESPACE = "http://dicom.nema.org/PS3.19/models/NativeDICOM"

router = APIRouter()


class _StoreResponse:
    """Lists the objects that were stored, and why the others were not (PS3.18 annex I)."""

    def __init__(self, study_url: str | None) -> None:
        self.status_if_none_stored = 409
        self._study_url = study_url
        self._items: defaultdict[str, list[Attributes]] = defaultdict(list)

    def acknowledge(self, sop_class_uid: str, sop_instance_uid: str, url: str) -> None:
        self._add(_STORED, _reference(sop_class_uid, sop_instance_uid) | {"RetrieveURL": url})

    def fail(self, sop_class_uid: str, sop_instance_uid: str, reason: int, comment: str) -> None:
        failure: dict[str, object] = {"FailureReason": reason, "ErrorComment": comment}
        if sop_instance_uid:
            self._add("FailedSOPSequence", _reference(sop_class_uid, sop_instance_uid) | failure)
        else:
            self._add("OtherFailuresSequence", failure)

    def encode(self, media_type: str) -> Response:
        attributes = dicom_json.from_values({"RetrieveURL": self._study_url, **self._items})
        if media_type == DICOM_JSON:
            return Response(dicom_json.dumps(attributes), self._status, media_type=media_type)
        model = _as_xml(Element("NativeDicomModel", xmlns=_NAMESPACE), attributes)
        return Response(tostring(model, "utf-8", xml_declaration=True), self._status, media_type=media_type)

    @property
    def _status(self) -> int:
        if _STORED not in self._items:
            return self.status_if_none_stored
        return 200 if len(self._items) == 1 else 202

    def _add(self, sequence: str, values: dict[str, object]) -> None:
        self._items[sequence].append(dict(sorted(dicom_json.from_values(values).items())))


def _reference(sop_class_uid: str, sop_instance_uid: str) -> dict[str, object]:
    return {
        "ReferencedSOPClassUID": printable(sop_class_uid)[:128],
        "ReferencedSOPInstanceUID": printable(sop_instance_uid)[:128],
    }


def _as_xml(parent: Element, attributes: Attributes) -> Element:
    """Write the Native DICOM Model of PS3.19, without person names and binary values, which never occur."""
    for tag, attribute in sorted(attributes.items()):
        keyword, vr = keyword_for_tag(int(tag, 16)), attribute["vr"]
        element = SubElement(parent, "DicomAttribute", {"tag": tag, "vr": vr, "keyword": keyword})
        for number, value in enumerate(attribute.get("Value", ()), start=1):
            if vr == "SQ":
                _as_xml(SubElement(element, "Item", number=str(number)), value)
            else:
                SubElement(element, "Value", number=str(number)).text = str(value)
    return parent


@router.post("/studies")
@router.post(STUDY)
@requires(Role.STORE)
async def store(
    request: Request, site: SiteDep, user: UserDep, uids: PathUidsDep, accept: AcceptDep
) -> Response:
    _check_media_type(request)
    response_type = choose_media_type(accept, RESPONSE_TYPES)
    # Uploads have their own thread limit, so that they never delay searches or retrievals.
    uploads: CapacityLimiter = request.app.state.uploads
    uploads.total_tokens = site.config.limits.associations
    response = await to_thread.run_sync(_Upload(request, user, uids.study).run, limiter=uploads)
    return response.encode(response_type)


def _check_media_type(request: Request) -> None:
    media_type = MediaType.parse(request.headers.get("content-type", ""))
    if media_type.name != MULTIPART or media_type.parameters.get("type", DICOM).lower() != DICOM:
        raise HTTPException(415, f'Send {MULTIPART}; type="{DICOM}", with a DICOM file in each part.')
    if request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "Send the body with no Content-Encoding.")


class _UploadAbortedError(Exception):
    """The node will not read the rest of the body."""


class _BlockingBody:
    """A request's body as a blocking iterator, for a worker thread."""

    def __init__(self, request: Request) -> None:
        self._chunks = request.stream()
        self._loop = asyncio.get_running_loop()
        self._deadline: float | None = None

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: from_thread.run(self._next), b"")

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        self._deadline = self._loop.time() + seconds
        yield
        self._deadline = None

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                await asyncio.sleep(0)  # lets the timeout fire even if data is always ready
                return await anext(self._chunks, b"")
        except TimeoutError:
            raise _UploadAbortedError("The request was not read beyond a refused object.") from None
        except ClientDisconnect:
            return b""


class _Upload:
    def __init__(self, request: Request, user: str, study_uid: str | None) -> None:
        self._request, self._user, self._study_uid = request, user, study_uid
        self._intake: Intake = request.app.state.intake
        self._body = _BlockingBody(request)
        self._response = _StoreResponse(url_of(request, study_uid) if study_uid else None)

    def run(self) -> _StoreResponse:
        try:
            self._store_all()
        except MultipartError as error:
            self._abort(400, CANNOT_UNDERSTAND, error)
        except StalledError as error:
            self._abort(408, PROCESSING_FAILURE, error)
        except _UploadAbortedError as error:
            self._abort(409, OUT_OF_RESOURCES, error)
        return self._response

    def _store_all(self) -> None:
        number = 0
        for number, part in enumerate(read_parts(self._request.headers["content-type"], self._body), start=1):
            if number > MAX_PARTS:
                raise _UploadAbortedError(f"Only the first {MAX_PARTS} objects of a request are read.")
            if not self._store(part):
                with self._body.time_limit(SKIP_SECONDS):
                    deque(part, maxlen=0)
        if not number:
            raise MultipartError("The body has no parts.")

    def _store(self, part: Iterator[bytes]) -> bool:
        head = _read_head(part)
        try:
            stored = self._intake.receive(
                chain([head], part), self._user, only_study=self._study_uid, origin=Origin.WEB
            )
        except (MultipartError, StalledError):
            self._response.fail(*_sop_uids(head), CANNOT_UNDERSTAND, "The object arrived incomplete.")
            raise
        except RefusedError as refusal:
            log.warning("Refused an object from %s. %s", self._user, refusal)
            self._response.fail(*_sop_uids(head), FAILURE_REASONS[type(refusal)], str(refusal))
        except Exception:
            log.exception("An object from %s could not be stored", self._user)
            self._response.fail(*_sop_uids(head), PROCESSING_FAILURE, "Internal error. See the node's log.")
        else:
            url = url_of(self._request, stored.study_uid, stored.series_uid, stored.sop_instance_uid)
            self._response.acknowledge(stored.sop_class_uid, stored.sop_instance_uid, url)
            return True
        return False

    def _abort(self, status: int, reason: int, error: Exception) -> None:
        log.warning("An upload from %s was aborted. %s", self._user, error)
        self._response.fail("", "", reason, str(error))
        self._response.status_if_none_stored = status


def _read_head(part: Iterator[bytes]) -> bytes:
    head = b""
    while len(head) < META_BYTES and (chunk := next(part, None)) is not None:
        head += chunk
    return head


def _sop_uids(head: bytes) -> tuple[str, str]:
    """Return a file's SOP class and instance UIDs, or empty strings if they cannot be read."""
    try:
        meta = Part10File(BytesIO(head[:META_BYTES])).meta
        return meta.code("MediaStorageSOPClassUID"), meta.code("MediaStorageSOPInstanceUID")
    except VALUE_ERRORS:
        return "", ""
