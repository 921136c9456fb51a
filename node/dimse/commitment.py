"""The messages of the Storage Commitment Push Model (PS3.4 annex J). The node is only ever the SCU."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom.association import Association

from node.dicom_status import PROCESSING_FAILURE

STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE = UID("1.2.840.10008.1.20.1"), UID("1.2.840.10008.1.20.1.1")
ACTION_TYPE = 1  # Request Storage Commitment


class UnreadableReportError(Exception):
    """An N-EVENT-REPORT does not contain a readable commitment result."""


@dataclass(frozen=True)
class CommitmentReport:
    transaction_uid: str
    committed: frozenset[str]
    failed: Mapping[str, int]  # SOP Instance UID: failure reason

    @classmethod
    def read(cls, information: Dataset) -> Self:
        try:
            committed = information.get("ReferencedSOPSequence", ())
            failed = {
                str(item.ReferencedSOPInstanceUID): int(item.get("FailureReason") or PROCESSING_FAILURE)
                for item in information.get("FailedSOPSequence", ())
            }
            committed_uids = frozenset(str(item.ReferencedSOPInstanceUID) for item in committed)
            return cls(str(information.TransactionUID), committed_uids, failed)
        except Exception as error:  # pydicom parses lazily, and raises many types for bad bytes
            raise UnreadableReportError("The report lacks a UID, or is malformed.") from error


def request(association: Association, transaction_uid: str, objects: Iterable[tuple[str, str]]) -> int | None:
    """Request commitment for (SOP class, SOP instance) UID pairs. Return the status, if one came."""
    action = Dataset()
    action.TransactionUID = transaction_uid
    action.ReferencedSOPSequence = [_reference(*uids) for uids in objects]
    with suppress(RuntimeError):  # the peer has just disconnected
        response, _ = association.send_n_action(action, ACTION_TYPE, STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE)
        status: int | None = response.get("Status")
        return status
    return None


def _reference(sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class_uid, sop_instance_uid
    return item
