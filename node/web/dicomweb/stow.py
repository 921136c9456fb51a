"""The answer to STOW-RS: what was stored, and why the rest was not (PS3.18 Annex I)."""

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

from analyzers.dicom.part10 import VALUE_ERRORS, read_meta
from analyzers.input_checks import printable
from node.dicom_status import CANNOT_UNDERSTAND, OUT_OF_RESOURCES, PROCESSING_FAILURE, REFUSALS
from node.dicomweb.multipart import DICOM, DICOM_JSON, MULTIPART, MediaType, MultipartError, read_parts
from node.errors import RefusedError, WrongStudyError
from node.intake.receiving import Intake
from node.web.dependencies import STUDY, PathUidsDep, SiteDep, StalledError, UserDep, url_of
from node.web.dicomweb import dicom_json
from node.web.dicomweb.accept import AcceptDep, choose_media_type
from node.web.dicomweb.dicom_json import Attributes

ANSWER_TYPES = (DICOM_JSON, "application/dicom+xml")

_STORED = "ReferencedSOPSequence"
_NAMESPACE = "http://dicom.nema.org/PS3.19/models/NativeDICOM"


class Receipt:
    def __init__(self, study_url: str | None) -> None:
        self.status_if_none_stored = 409
        self._study_url = study_url
        self._items: defaultdict[str, list[Attributes]] = defaultdict(list)

    def acknowledge(self, sop_class_uid: str, sop_instance_uid: str, url: str) -> None:
        self._add(_STORED, _reference(sop_class_uid, sop_instance_uid) | {"RetrieveURL": url})

    def fail(self, sop_class_uid: str, sop_instance_uid: str, reason: int, why: str) -> None:
        failure: dict[str, object] = {"FailureReason": reason, "ErrorComment": why}
        if sop_instance_uid:
            self._add("FailedSOPSequence", _reference(sop_class_uid, sop_instance_uid) | failure)
        else:
            self._add("OtherFailuresSequence", failure)

    def as_response(self, media_type: str) -> Response:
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
    """The Native DICOM Model of PS3.19, as far as a receipt needs it: no names and no binary values."""
    for tag, attribute in sorted(attributes.items()):
        keyword, vr = keyword_for_tag(int(tag, 16)), attribute["vr"]
        element = SubElement(parent, "DicomAttribute", {"tag": tag, "vr": vr, "keyword": keyword})
        for number, value in enumerate(attribute.get("Value", ()), start=1):
            if vr == "SQ":
                _as_xml(SubElement(element, "Item", number=str(number)), value)
            else:
                SubElement(element, "Value", number=str(number)).text = str(value)
    return parent


# MERGED: STOW-RS (PS3.18 10.5): each part goes to intake as it arrives, and is acknowledged only once stored.


log = logging.getLogger(__name__)

FAILURE_REASONS = REFUSALS | {WrongStudyError: 0xC409}
MAX_PARTS = 20_000
META_BYTES = 2048  # holds a file's own UIDs
SKIP_SECONDS = 3.0  # for the rest of a refused object to pass, so that those behind it can be stored

router = APIRouter()


@router.post("/studies")
@router.post(STUDY)
async def store(
    request: Request, site: SiteDep, user: UserDep, target: PathUidsDep, wishes: AcceptDep
) -> Response:
    _check_media_type(request)
    answer_type = choose_media_type(wishes, ANSWER_TYPES)
    # Uploads have threads of their own, so that they never keep a search or a viewer waiting.
    uploads: CapacityLimiter = request.app.state.uploads
    uploads.total_tokens = site.config.limits.associations
    receipt = await to_thread.run_sync(_Upload(request, user, target.study).run, limiter=uploads)
    return receipt.as_response(answer_type)


def _check_media_type(request: Request) -> None:
    media_type = MediaType.parse(request.headers.get("content-type", ""))
    if media_type.name != MULTIPART or media_type.parameters.get("type", DICOM).lower() != DICOM:
        raise HTTPException(415, f'Send {MULTIPART}; type="{DICOM}", with a DICOM file in each part.')
    if request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "Send the body with no Content-Encoding.")


class _AbandonedError(Exception):
    """The rest of a body is not worth waiting for."""


class _Body:
    """A request's body, for a thread that may block."""

    def __init__(self, request: Request) -> None:
        self._chunks = request.stream()
        self._loop = asyncio.get_running_loop()
        self._deadline: float | None = None

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: from_thread.run(self._next), b"")

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        self._deadline = self._loop.time() + seconds
        yield
        self._deadline = None

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                await asyncio.sleep(0)  # a body that is always ready must meet the deadline too
                return await anext(self._chunks, b"")
        except TimeoutError:
            raise _AbandonedError("The rest of the request was not read, after a refused object.") from None
        except ClientDisconnect:
            return b""


class _Upload:
    def __init__(self, request: Request, user: str, study_uid: str | None) -> None:
        self._request, self._user, self._study_uid = request, user, study_uid
        self._intake: Intake = request.app.state.intake
        self._body, self._receipt = _Body(request), Receipt(url_of(request, study_uid) if study_uid else None)

    def run(self) -> Receipt:
        try:
            self._store_all()
        except MultipartError as error:
            self._break_off(400, CANNOT_UNDERSTAND, error)
        except StalledError as error:
            self._break_off(408, PROCESSING_FAILURE, error)
        except _AbandonedError as error:
            self._break_off(409, OUT_OF_RESOURCES, error)
        return self._receipt

    def _store_all(self) -> None:
        number = 0
        for number, part in enumerate(read_parts(self._request.headers["content-type"], self._body), start=1):
            if number > MAX_PARTS:
                raise _AbandonedError(f"Only the first {MAX_PARTS} objects of a request are read.")
            if not self._store(part):
                with self._body.within(SKIP_SECONDS):
                    deque(part, maxlen=0)
        if not number:
            raise MultipartError("The body has no parts.")

    def _store(self, part: Iterator[bytes]) -> bool:
        beginning = _beginning(part)
        try:
            stored = self._intake.receive(chain([beginning], part), self._user, only_study=self._study_uid)
        except (MultipartError, StalledError):
            self._receipt.fail(*_uids(beginning), CANNOT_UNDERSTAND, "The object did not arrive whole.")
            raise
        except RefusedError as refusal:
            log.warning("Refused an object from %s. %s", self._user, refusal)
            self._receipt.fail(*_uids(beginning), FAILURE_REASONS[type(refusal)], str(refusal))
        except Exception:
            log.exception("An object from %s could not be stored", self._user)
            self._receipt.fail(*_uids(beginning), PROCESSING_FAILURE, "The node met a fault. See its log.")
        else:
            url = url_of(self._request, stored.study_uid, stored.series_uid, stored.sop_instance_uid)
            self._receipt.acknowledge(stored.sop_class_uid, stored.sop_instance_uid, url)
            return True
        return False

    def _break_off(self, status: int, reason: int, error: Exception) -> None:
        log.warning("An upload from %s was broken off. %s", self._user, error)
        self._receipt.fail("", "", reason, str(error))
        self._receipt.status_if_none_stored = status


def _beginning(part: Iterator[bytes]) -> bytes:
    beginning = b""
    while len(beginning) < META_BYTES and (chunk := next(part, None)) is not None:
        beginning += chunk
    return beginning


def _uids(beginning: bytes) -> tuple[str, str]:
    """Return the class and instance that a refused file says it is."""
    try:
        meta = read_meta(BytesIO(beginning[:META_BYTES]))
        return str(meta.MediaStorageSOPClassUID), str(meta.MediaStorageSOPInstanceUID)
    except VALUE_ERRORS:
        return "", ""
