"""The statuses of PS3.7 annex C and PS3.4. STOW-RS and storage commitment give them as failure reasons."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from pynetdicom.status import STATUS_WARNING, code_to_category

from node.errors import InvalidUidError, NoSpaceError, RefusedError, UnreadableObjectError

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

REFUSALS: dict[type[RefusedError], int] = {
    NoSpaceError: OUT_OF_RESOURCES,
    UnreadableObjectError: CANNOT_UNDERSTAND,
    InvalidUidError: INVALID_INSTANCE,
}


# MERGED: What a courier needs of a way to send, and what a destination can answer.


class SendStatus(Enum):
    STORED = auto()
    LATER = auto()  # worth trying for as long as it takes
    ERROR = auto()  # worth trying a few times
    REFUSED = auto()


@dataclass(frozen=True)
class SendOutcome:
    status: SendStatus
    note: str | None = None
    is_known_absent: bool = False  # this try left nothing at the destination


class Sender(Protocol):
    def connected(self, sop_class_uids: Iterable[str]) -> AbstractContextManager[None]:
        """Prepare to send these classes, or raise `UnreachableError`."""

    def store(self, sop_class_uid: str, sop_instance_uid: str, path: Path) -> SendOutcome:
        """Raise `UnreachableError` if no other object would fare better."""

    @property
    def is_disconnected(self) -> bool: ...

    def interrupt(self) -> None:
        """End any wait for the peer, from another thread."""


def outcome_of_status(status: int, name: str) -> SendOutcome:
    """`name` is the object's class. The peer's own comment is left out, since it may name the patient."""
    if status == SUCCESS:
        return SendOutcome(SendStatus.STORED)
    if status == ALREADY_STORED or code_to_category(status) == STATUS_WARNING:
        return SendOutcome(SendStatus.STORED, f"It stored {name} with warning 0x{status:04X}.")
    if status >> 8 == 0xA7:
        return SendOutcome(
            SendStatus.LATER, f"It had no room for {name} (0x{status:04X}).", is_known_absent=True
        )
    send_status = SendStatus.REFUSED if status == CLASS_NOT_SUPPORTED else SendStatus.ERROR
    return SendOutcome(send_status, f"It refused {name} (0x{status:04X}).", is_known_absent=True)


def unreadable_file(name: str) -> SendOutcome:
    return SendOutcome(SendStatus.ERROR, f"The file of a {name} object cannot be read.", is_known_absent=True)
