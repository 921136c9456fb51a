"""Stores each received object. Once `Intake.receive` returns, the sender may delete its own copy."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial

from pydicom.uid import KeyObjectSelectionDocumentStorage
from sqlalchemy.exc import OperationalError

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import Instance, make_instance
from analyzers.dicom.part10 import UnreadableFileError, parse_file
from analyzers.protocol import is_quick
from node.config.peers import DimsePeer
from node.config.values import MB
from node.dicom_status import check_uid
from node.errors import NoSpaceError, RefusedError, UnreadableObjectError, WrongStudyError
from node.intake import duplicates
from node.intake.group_commit import GroupCommit
from node.ledger import image_removal, images, results
from node.ledger.images import DuplicateKind, ReceivedImage, StoredCopy
from node.monitoring import RECEIVED, REFUSED
from node.routing.router import priority_of
from node.site import Site
from node.storage import new_name
from sr_templates.types import RejectionReason

log = logging.getLogger(__name__)

# The titles of rejection notes in IHE's IOCM profile. An expired retention period says nothing of a result.
REJECTIONS = {
    "113001": RejectionReason.QUALITY,
    "113037": RejectionReason.SAFETY,
    "113038": RejectionReason.WORKLIST,
    "113039": None,
}


class Origin(Enum):
    """How an object came, which says what kind of name its sender has."""

    PEER = auto()  # by C-STORE, from an AE title; or by a back-fill, from a peer's name
    WEB = auto()  # by STOW-RS, with a token's name
    UPLOAD = auto()  # in the console, from a user


def _rejection_title(instance: Instance, header: Header) -> str | None:
    is_key_object = instance.sop_class_uid == KeyObjectSelectionDocumentStorage
    titles = header.items("ConceptNameCodeSequence") if is_key_object else ()
    codes = (title.code("CodeValue") for title in titles if title.code("CodingSchemeDesignator") == "DCM")
    return next((code for code in codes if code in REJECTIONS), None)


def _named_objects(note: Header) -> Iterator[tuple[str, list[str]]]:
    """Yield the UID of each study that a rejection note names, with the UIDs of the objects."""
    for study in note.items("CurrentRequestedProcedureEvidenceSequence"):
        named = (
            each
            for series in study.items("ReferencedSeriesSequence")
            for each in series.items("ReferencedSOPSequence")
        )
        yield study.code("StudyInstanceUID"), [each.code("ReferencedSOPInstanceUID") for each in named]


class Intake:
    def __init__(self, site: Site) -> None:
        self._site, self._analyzers, self._ledger, self._data = site, site.analyzers, site.ledger, site.data
        self._group_commit = GroupCommit(site)

    def receive(
        self,
        chunks: Iterable[bytes],
        sender: str,
        *,
        only_study: str | None = None,
        origin: Origin = Origin.PEER,
    ) -> Instance:
        """Store a Part 10 file byte for byte and return its header, or raise a `RefusedError`."""
        with REFUSED.count_exceptions(RefusedError):
            try:
                instance = self._store(chunks, sender, only_study, origin)
            except OSError as error:
                raise NoSpaceError(f"The data directory cannot be written: {error.strerror}.") from error
            except OperationalError as error:
                raise NoSpaceError(f"The ledger cannot be written: {error.orig}.") from error
        RECEIVED.inc()
        return instance

    def check_room(self, size_bytes: int, unwritten_bytes: int) -> None:
        limits = self._site.config.limits
        if size_bytes > limits.object_mb * MB:
            raise NoSpaceError(f"The object is over limits.object_mb ({limits.object_mb}).")
        if self._data.free_bytes() - unwritten_bytes < limits.reserve_mb * MB:
            raise NoSpaceError(f"The disk is down to limits.reserve_mb ({limits.reserve_mb}).")

    def _store(
        self, chunks: Iterable[bytes], sender: str, only_study: str | None, origin: Origin
    ) -> Instance:
        name, is_recorded = new_name("images", ".dcm"), False
        with self._data.tentative(name, lambda name: is_recorded or self._is_stored(name)):
            size_bytes = self._write(name, chunks)
            instance, header = self._read(name)
            if only_study not in (None, instance.study_uid):
                raise WrongStudyError("The object belongs to another study than the one named.")
            if instance.is_own_result:
                return instance
            if (title := _rejection_title(instance, header)) is None:
                image = self._describe(instance, header, name, size_bytes, sender)
                is_recorded = self._record(replace(image, is_uploaded=origin is Origin.UPLOAD))
            elif rejection := REJECTIONS[title]:
                self._apply_rejection_note(header, rejection, sender, origin)
        return instance

    def _apply_rejection_note(
        self, note: Header, rejection: RejectionReason, sender: str, origin: Origin
    ) -> None:
        listed = self._site.config.peers
        callers = [name for name, p in listed.items() if isinstance(p, DimsePeer) and p.ae_title == sender]
        named = [sender] if sender in listed else []
        # One peer's AE title may be another's name, and that other peer must still be told.
        if not (peers := {Origin.PEER: callers or named, Origin.WEB: named, Origin.UPLOAD: []}[origin]):
            log.warning("A rejection note from %s is ignored, since no peer has that name.", sender)
            return
        times = self._site.quiet_times
        with self._ledger.write() as ledger:
            for study_uid, uids in _named_objects(note):
                image_removal.record_rejection_note(ledger, study_uid, uids, rejection, sender, peers, times)

    def _write(self, name: str, chunks: Iterable[bytes]) -> int:
        size_bytes = 0
        with self._data.create(name) as file:
            for chunk in chunks:
                self.check_room(size_bytes + len(chunk), len(chunk))
                size_bytes += file.write(chunk)
        return size_bytes

    def _read(self, name: str) -> tuple[Instance, Header]:
        try:
            with without_pydicom_warnings():
                contents = parse_file(path := self._data.root / name)
                instance = make_instance(path, contents)
        except UnreadableFileError as error:
            raise UnreadableObjectError("The data set is unreadable, or lacks a UID.") from error
        if instance.damage:
            raise UnreadableObjectError("The data set is truncated or damaged.")
        for uid in (instance.study_uid, instance.series_uid, instance.sop_instance_uid):
            check_uid(uid)
        return instance, contents.header

    def _describe(
        self, instance: Instance, header: Header, name: str, size_bytes: int, sender: str
    ) -> ReceivedImage:
        analyzers = [analyzer for analyzer in self._analyzers if analyzer.accepts(instance)]
        accepted_by, quick = (
            frozenset(a.name for a in analyzers),
            all(is_quick(a, instance) for a in analyzers),
        )
        priority = priority_of(self._site.config, accepted_by, lambda: header, sender)
        return ReceivedImage(instance, header, name, size_bytes, sender, accepted_by, quick, priority)

    def _record(self, image: ReceivedImage) -> bool:
        """Say whether the file was kept."""
        if self._group_commit.record(image):
            return True
        while True:
            with suppress(images.CopiesChangedError):
                return self._compare_and_record(image)

    def _compare_and_record(self, image: ReceivedImage) -> bool:
        """Comparing files takes too long to do under the ledger's lock."""
        with self._ledger.read() as ledger:
            if results.is_own_object(ledger, image.instance.sop_instance_uid):
                return False
            copies = images.copies(ledger, image.instance.sop_instance_uid)
        compared = {copy: self._compare(copy, image) for copy in copies}
        corrected = [copy for copy in copies if not compared[copy].keeps_the_copy]
        image = self._routed_as_first_sent(image, corrected)
        with ExitStack() as superseded:
            for copy in corrected:
                superseded.enter_context(self._data.tentative(copy.path, self._is_stored))
            with self._ledger.write() as ledger:
                return images.record(ledger, image, compared, self._site.quiet_times)

    def _routed_as_first_sent(self, image: ReceivedImage, corrected: Iterable[StoredCopy]) -> ReceivedImage:
        """A rule may take an image only from its scanner. A correction from the PACS is routed likewise."""
        for copy in corrected if image.priority is None else ():
            priority = priority_of(self._site.config, image.accepted_by, lambda: image.header, copy.sender)
            if priority is not None:
                return replace(image, priority=priority, first_sender=copy.sender)
        return image

    def _compare(self, copy: StoredCopy, image: ReceivedImage) -> DuplicateKind:
        in_same_study = copy.study_uid == image.instance.study_uid
        found = duplicates.compare(
            self._data.root / copy.path, image.instance, self._analyzers, in_same_study=in_same_study
        )
        if found is not DuplicateKind.SAME:
            return found
        priority = partial(priority_of, self._site.config, image.accepted_by)
        try:
            first_priority = priority(lambda: parse_file(self._data.root / copy.path).header, copy.sender)
        except (FileNotFoundError, UnreadableFileError):
            return DuplicateKind.COPY_UNREADABLE
        if first_priority is None:
            return found if image.priority is None else DuplicateKind.NEWLY_ROUTED
        # A rule now excludes the image because of its tags, and not because of who sent it.
        is_excluded = image.priority is None and priority(lambda: image.header, copy.sender) is None
        return DuplicateKind.OTHER_TAGS if is_excluded else found

    def _is_stored(self, path: str) -> bool:
        with self._ledger.read() as ledger:
            return images.is_stored(ledger, path)
