"""What a back-fill needs of a peer, however it is spoken to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Protocol, Self

from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.uid import UID
from pynetdicom import build_context
from pynetdicom.association import Association

from node.config import Config
from node.config.peers import DimsePeer
from node.dicom_status import DESTINATION_UNKNOWN, SUCCESS
from node.dimse.client import PROPOSED_SYNTAXES, associate, disconnect
from node.errors import UnreachableError
from node.wording import counted

RETURN_KEYS = ("StudyInstanceUID", "AccessionNumber", "PatientID", "StudyDate", "ModalitiesInStudy")


class FetchError(Exception):
    """The peer was reached, but did not give all that was asked for."""


@dataclass(frozen=True)
class RemoteStudy:
    study_uid: str
    accession_number: str
    patient_id: str
    date: str
    modalities: frozenset[str]  # empty where the peer does not say

    @classmethod
    def of(cls, answer: Dataset) -> Self:
        uid, accession_number, patient_id, date, modalities = (_text(answer, key) for key in RETURN_KEYS)
        return cls(uid, accession_number, patient_id, date, frozenset(modalities.split("\\")) - {""})


class StudySource(Protocol):
    """Each method raises `FetchError`, or `UnreachableError` where no other study would fare better."""

    def find(self, keys: Mapping[str, str]) -> list[RemoteStudy]:
        """Return the studies that match these values, given by keyword."""

    def retrieve(self, study_uid: str) -> None:
        """Return once every object of a study has passed through intake."""

    def interrupt(self) -> None:
        """End any wait for the peer, from another thread."""


def _text(answer: Dataset, keyword: str) -> str:
    value = answer.get(keyword) or ""
    return "\\".join(str(each).strip() for each in (value if isinstance(value, MultiValue) else [value]))


# MERGED: Which studies are wanted.


@dataclass(frozen=True)
class StudyQuery:
    """A study must meet every condition that is given."""

    accession_numbers: tuple[str, ...]
    patient_ids: tuple[str, ...]
    dates: tuple[date, date] | None  # the first and the last
    modalities: frozenset[str]

    def ask(self, source: StudySource) -> list[RemoteStudy]:
        """Return the wanted studies, newest first."""
        found = {match.study_uid: match for keys in self._searches() for match in source.find(keys)}
        return sorted(filter(self._wants, found.values()), key=lambda match: match.date, reverse=True)

    def _searches(self) -> Iterator[dict[str, str]]:
        """Many small ones, since archives cut long answers short, and some do not say so."""
        if self.accession_numbers:
            yield from ({"AccessionNumber": number} for number in self.accession_numbers)
        elif self.patient_ids:
            yield from ({"PatientID": patient_id} for patient_id in self.patient_ids)
        elif self.dates:
            first, last = self.dates
            for offset in range((last - first).days + 1):
                yield {"StudyDate": f"{first + timedelta(offset):%Y%m%d}"}

    def _wants(self, match: RemoteStudy) -> bool:
        """Checked here too: a peer may ignore a key, or read * and ? in a value as wildcards."""
        return (
            bool(match.study_uid)
            and (not self.accession_numbers or match.accession_number in self.accession_numbers)
            and (not self.patient_ids or match.patient_id in self.patient_ids)
            and (not self.dates or f"{self.dates[0]:%Y%m%d}" <= match.date <= f"{self.dates[1]:%Y%m%d}")
            and (not match.modalities or bool(match.modalities & self.modalities))
        )


# MERGED: C-FIND and C-MOVE, at the study root.


FIND, MOVE = UID("1.2.840.10008.5.1.4.1.2.2.1"), UID("1.2.840.10008.5.1.4.1.2.2.2")


class DimseSource:
    def __init__(self, peer: DimsePeer, config: Config) -> None:
        self._peer, self._config = peer, config
        self._association: Association | None = None

    def find(self, keys: Mapping[str, str]) -> list[RemoteStudy]:
        identifier = _identifier(dict.fromkeys(RETURN_KEYS, "") | dict(keys))
        with self._calling(FIND, self._config.limits.send_seconds) as association:
            *answers, (status, _) = association.send_c_find(identifier, FIND)
        self._check(status, "search")
        if any(answer is None for _, answer in answers):
            raise FetchError(f"{self._peer.where} gave an answer that cannot be read.")
        return [RemoteStudy.of(answer) for _, answer in answers if answer]

    def retrieve(self, study_uid: str) -> None:
        identifier, ae_title = _identifier({"StudyInstanceUID": study_uid}), self._config.ae_title
        # A peer need say nothing until it has moved the whole study.
        with self._calling(MOVE, self._config.max_wait_seconds) as association:
            *_, (status, _) = association.send_c_move(identifier, ae_title, MOVE)
        if status.get("Status") == DESTINATION_UNKNOWN:
            raise UnreachableError(f"{self._peer.where} does not know {ae_title}. Add it as a destination.")
        self._check(status, "move")

    def interrupt(self) -> None:
        if self._association:
            disconnect(self._association)

    @contextmanager
    def _calling(self, model: UID, timeout_seconds: float) -> Iterator[Association]:
        contexts = [build_context(model, list(PROPOSED_SYNTAXES))]
        with associate(
            self._config.ae_title, self._peer, contexts, timeout_seconds, on_start=self._remember
        ) as association:
            if not association.accepted_contexts:
                raise UnreachableError(f"{self._peer.where} does not offer {model.name}.")
            yield association

    def _remember(self, association: Association) -> None:
        self._association = association

    def _check(self, status: Dataset, request: str) -> None:
        """The peer's own comment is left out, since it may name the patient."""
        code, where = status.get("Status"), self._peer.where
        if code is None:
            raise FetchError(f"{where} hung up or fell silent. Check that it lets this node {request}.")
        if failed := status.get("NumberOfFailedSuboperations"):
            raise FetchError(
                f"{where} could not send {counted(failed, 'object')}. See its log, and this node's."
            )
        if code != SUCCESS:
            raise FetchError(f"{where} did not finish the {request} (0x{code:04X}).")


def _identifier(keys: Mapping[str, str]) -> Dataset:
    identifier = Dataset()
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in {"QueryRetrieveLevel": "STUDY", **keys}.items():
        setattr(identifier, keyword, value)
    return identifier
