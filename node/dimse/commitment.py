"""The messages of the Storage Commitment Push Model (PS3.4 annex J), on the user's side alone."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from node.dicom_status import PROCESSING_FAILURE
from node.dimse.client import PROPOSED_SYNTAXES

STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE = UID("1.2.840.10008.1.20.1"), UID("1.2.840.10008.1.20.1.1")
REQUEST_COMMITMENT = 1


class UnreadableReportError(Exception):
    """An N-EVENT-REPORT holds no commitment result."""


@dataclass(frozen=True)
class CommitmentReport:
    transaction_uid: str
    committed: frozenset[str]
    failed: Mapping[str, int]  # SOP Instance UID: failure reason

    @classmethod
    def read(cls, information: Dataset) -> Self:
        try:
            return cls._of(information)
        except Exception as error:  # pydicom parses on first use, and has no one error for bad bytes
            raise UnreadableReportError("It lacks a UID, or is malformed.") from error

    @classmethod
    def _of(cls, dataset: Dataset) -> Self:
        committed = (str(item.ReferencedSOPInstanceUID) for item in dataset.get("ReferencedSOPSequence", ()))
        failed = {
            str(item.ReferencedSOPInstanceUID): int(item.get("FailureReason") or PROCESSING_FAILURE)
            for item in dataset.get("FailedSOPSequence", ())
        }
        return cls(str(dataset.TransactionUID), frozenset(committed), failed)


def context() -> PresentationContext:
    return build_context(STORAGE_COMMITMENT, list(PROPOSED_SYNTAXES))


def request(association: Association, transaction_uid: str, objects: Iterable[tuple[str, str]]) -> int | None:
    """Ask for commitment to objects, each a class and an instance UID. Return the status, if one came."""
    action = Dataset()
    action.TransactionUID = transaction_uid
    action.ReferencedSOPSequence = [_reference(*uids) for uids in objects]
    with suppress(RuntimeError):  # the peer has just hung up
        answer, _ = association.send_n_action(
            action, REQUEST_COMMITMENT, STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE
        )
        status: int | None = answer.get("Status")
        return status
    return None


def _reference(sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class_uid, sop_instance_uid
    return item
