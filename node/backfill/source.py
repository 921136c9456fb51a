"""Finding and retrieving a peer's studies: the interface, the query, and the C-FIND and C-MOVE source."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Protocol, Self

from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.uid import UID
from pynetdicom.association import Association

from analyzers.output import counted
from node.dicom_status import DESTINATION_UNKNOWN, SUCCESS
from node.dimse.client import DimseClient
from node.errors import UnreachableError

RETURN_KEYS = (
    "StudyInstanceUID",
    "AccessionNumber",
    "PatientID",
    "IssuerOfPatientID",
    "StudyDate",
    "StudyDescription",
    "ModalitiesInStudy",
)
FIND, MOVE = UID("1.2.840.10008.5.1.4.1.2.2.1"), UID("1.2.840.10008.5.1.4.1.2.2.2")


class FetchError(Exception):
    """The peer was reached, but did not return everything that was requested."""


@dataclass(frozen=True)
class RemoteStudy:
    study_uid: str
    accession_number: str
    patient_id: str
    issuer: str  # of the patient ID; empty where the peer does not say
    date: str  # YYYYMMDD
    description: str
    modalities: frozenset[str]  # empty where the peer does not say

    @classmethod
    def from_dataset(cls, response: Dataset) -> Self:
        uid, accession, patient, issuer, day, description, kinds = (_text(response, k) for k in RETURN_KEYS)
        return cls(uid, accession, patient, issuer, day, description, frozenset(kinds.split("\\")) - {""})


class StudySource(Protocol):
    """Each method raises `FetchError`, or `UnreachableError` if the failure would affect every study."""

    def find(self, keys: Mapping[str, str]) -> list[RemoteStudy]:
        """Return the studies that match these values, given by DICOM keyword."""

    def retrieve(self, study_uid: str) -> None:
        """Return once every object of a study has passed through intake."""

    def interrupt(self) -> None:
        """Stop waiting for the peer. Called from another thread."""


def _text(response: Dataset, keyword: str) -> str:
    value = response.get(keyword) or ""
    return "\\".join(str(each).strip() for each in (value if isinstance(value, MultiValue) else [value]))


@dataclass(frozen=True)
class StudyQuery:
    """A study must meet every condition that is given."""

    accession_numbers: tuple[str, ...]
    patient_ids: tuple[str, ...]
    dates: tuple[date, date] | None  # first and last, inclusive
    modalities: frozenset[str]

    def run(self, source: StudySource) -> list[RemoteStudy]:
        """Return the matching studies, newest first."""
        found = {study.study_uid: study for keys in self._searches() for study in source.find(keys)}
        return sorted(filter(self._matches, found.values()), key=lambda study: study.date, reverse=True)

    def _searches(self) -> Iterator[dict[str, str]]:
        """Yield many small searches, because archives truncate long responses, sometimes silently."""
        if self.accession_numbers:
            yield from ({"AccessionNumber": number} for number in self.accession_numbers)
        elif self.patient_ids:
            yield from ({"PatientID": patient_id} for patient_id in self.patient_ids)
        elif self.dates:
            first, last = self.dates
            for offset in range((last - first).days + 1):
                yield {"StudyDate": f"{first + timedelta(offset):%Y%m%d}"}

    def _matches(self, study: RemoteStudy) -> bool:
        """Check again here, since a peer may ignore a key or treat * and ? as wildcards."""
        return (
            bool(study.study_uid)
            and (not self.accession_numbers or study.accession_number in self.accession_numbers)
            and (not self.patient_ids or study.patient_id in self.patient_ids)
            and (not self.dates or f"{self.dates[0]:%Y%m%d}" <= study.date <= f"{self.dates[1]:%Y%m%d}")
            and (not study.modalities or bool(study.modalities & self.modalities))
        )


class DimseSource(DimseClient):
    """The `StudySource` for C-FIND and C-MOVE, in the study root model."""

    def find(self, keys: Mapping[str, str]) -> list[RemoteStudy]:
        identifier = _identifier(dict.fromkeys(RETURN_KEYS, "") | dict(keys))
        with self._associate(FIND) as association:
            *responses, (status, _) = association.send_c_find(identifier, FIND)
        self._check_status(status, "search")
        if any(response is None for _, response in responses):
            raise FetchError(f"{self.peer.location} sent a response that cannot be read.")
        return [RemoteStudy.from_dataset(response) for _, response in responses if response]

    def retrieve(self, study_uid: str) -> None:
        identifier, ae_title = _identifier({"StudyInstanceUID": study_uid}), self.ae_title
        with self._associate(MOVE) as association:
            *_, (status, _) = association.send_c_move(identifier, ae_title, MOVE)
        if status.get("Status") == DESTINATION_UNKNOWN:
            raise UnreachableError(f"{self.peer.location} does not know {ae_title}. Add it as a destination.")
        self._check_status(status, "move")

    @contextmanager
    def _associate(self, model: UID) -> Iterator[Association]:
        with self.connected([model]) as association:
            if not association.accepted_contexts:
                raise UnreachableError(f"{self.peer.location} does not offer {model.name}.")
            yield association

    def _check_status(self, status: Dataset, request: str) -> None:
        """The message leaves out the peer's own comment, which may name the patient."""
        code, where = status.get("Status"), self.peer.location
        if code is None:
            raise FetchError(f"{where} disconnected or timed out. Check that it lets this node {request}.")
        if failed := status.get("NumberOfFailedSuboperations"):
            raise FetchError(f"{where} could not send {counted(failed, 'object')}. See the logs of both.")
        if code != SUCCESS:
            raise FetchError(f"{where} did not finish the {request} (0x{code:04X}).")


def _identifier(keys: Mapping[str, str]) -> Dataset:
    identifier = Dataset()
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in {"QueryRetrieveLevel": "STUDY", **keys}.items():
        setattr(identifier, keyword, value)
    return identifier
