"""What DIMSE, DICOMweb and delivery share: DICOM status codes, and what they mean for a sent object."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from node.errors import InvalidUidError, NoSpaceError, RefusedError, UnreadableObjectError

# From PS3.7 annex C and PS3.4. STOW-RS and storage commitment use the same codes as failure reasons.
SUCCESS = 0x0000
PROCESSING_FAILURE = 0x0110
ALREADY_STORED = 0x0111
INVALID_ARGUMENT = 0x0115
INVALID_INSTANCE = 0x0117
CLASS_NOT_SUPPORTED = 0x0122
UNRECOGNISED_OPERATION = 0x0211
OUT_OF_RESOURCES = 0xA700
DESTINATION_UNKNOWN = 0xA801
CANNOT_UNDERSTAND = 0xC000
SYNTAX_NOT_SUPPORTED = 0xC122
GENERAL_WARNINGS = (0x0001, 0x0107, 0x0116)  # every 0xBxxx is a warning too

REFUSALS: dict[type[RefusedError], int] = {
    NoSpaceError: OUT_OF_RESOURCES,
    UnreadableObjectError: CANNOT_UNDERSTAND,
    InvalidUidError: INVALID_INSTANCE,
}


def check_uid(uid: str) -> None:
    """Refuse a UID that is unsafe in a path or URL. Allow letters and leading zeros, as real archives do."""
    if not re.fullmatch(r"[\w.-]{1,128}", uid, re.ASCII) or ".." in uid:
        raise InvalidUidError("A UID contains characters that are not allowed.")


class SendStatus(Enum):
    STORED = auto()
    LATER = auto()  # a temporary problem: retry without limit
    NO_RESPONSE = auto()  # the peer may have stored it: retry without limit
    ERROR = auto()  # retry a limited number of times
    REFUSED = auto()  # a retry would not help


@dataclass(frozen=True)
class SendOutcome:
    """The outcome of one attempt to send one object."""

    status: SendStatus
    note: str | None = None  # never quotes the peer's own comment, which may name the patient
    is_known_absent: bool = False  # this attempt certainly stored nothing at the destination


Images = Iterable[tuple[str, Path]]  # the SOP class and the file of each object that may be compressed


class Sender(Protocol):
    """Sends objects to one peer, by C-STORE or STOW-RS."""

    def connected(self, sop_class_uids: Iterable[str], images: Images = ()) -> AbstractContextManager[object]:
        """Connect in order to send these SOP classes, or raise `UnreachableError`."""

    def store(self, sop_class_uid: str, sop_instance_uid: str, path: Path) -> SendOutcome:
        """Send one file. Raise `UnreachableError` if the failure would affect every object."""

    @property
    def is_disconnected(self) -> bool: ...

    def interrupt(self) -> None:
        """Stop waiting for the peer. Called from another thread."""


def outcome_of_status(status: int, class_name: str) -> SendOutcome:
    """Interpret a C-STORE status or a STOW-RS failure reason."""
    if status == SUCCESS:
        return SendOutcome(SendStatus.STORED)
    if status in (ALREADY_STORED, *GENERAL_WARNINGS) or status >> 12 == 0xB:
        return stored_with_warning(status, class_name)
    if status & 0xFF00 == OUT_OF_RESOURCES:
        return not_stored(SendStatus.LATER, f"The peer had no room for {class_name} (0x{status:04X}).")
    send_status = SendStatus.REFUSED if status == CLASS_NOT_SUPPORTED else SendStatus.ERROR
    return not_stored(send_status, f"The peer refused {class_name} (0x{status:04X}).")


def stored_with_warning(status: int, class_name: str) -> SendOutcome:
    return SendOutcome(SendStatus.STORED, f"The peer stored {class_name} with warning 0x{status:04X}.")


def not_stored(status: SendStatus, note: str | None) -> SendOutcome:
    return SendOutcome(status, note, is_known_absent=True)


def no_response(class_name: str) -> SendOutcome:
    return SendOutcome(SendStatus.NO_RESPONSE, f"The peer did not respond when sent {class_name}.")


def unreadable_file(class_name: str) -> SendOutcome:
    return not_stored(SendStatus.ERROR, f"The file of a {class_name} object cannot be read.")
