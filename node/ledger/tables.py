"""The schema, for SQLite and PostgreSQL alike. Any change here needs a migration."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

from sqlalchemy import ForeignKey, Index, UniqueConstraint, false, text
from sqlalchemy.orm import Mapped, mapped_column, relationship

from analyzers.dicom.instances import Patient
from analyzers.results import Status
from node.ledger.columns import BaseRow
from node.lifecycle import (
    CommitmentState,
    DeliveryState,
    Explanation,
    FetchState,
    JobState,
    Reason,
    ResultState,
)
from sr_templates.types import NoticeKind

IMAGE = "image"  # the kind of an object that is an uploaded image


def _one_job_per_study(name: str, where: str) -> Index:
    return Index(name, "study_id", unique=True, sqlite_where=text(where), postgresql_where=text(where))


StudyId = Annotated[int, mapped_column(ForeignKey("studies.id", ondelete="CASCADE"), index=True)]


class StudyRow(BaseRow):
    __tablename__ = "studies"
    __table_args__ = (Index(None, "purged_at", "last_received_at"), Index(None, "state", "last_received_at"))

    uid: Mapped[str] = mapped_column(unique=True)
    accession_number: Mapped[str] = mapped_column(index=True)
    date: Mapped[str] = mapped_column(index=True)
    time: Mapped[str]
    description: Mapped[str]
    dicom_study_id: Mapped[str] = mapped_column(server_default="")  # (0020,0010)
    referring_physician: Mapped[str] = mapped_column(server_default="")
    first_received_at: Mapped[datetime]
    last_received_at: Mapped[datetime] = mapped_column(index=True)
    revision: Mapped[int] = mapped_column(default=0)  # goes up with each change that could alter a result
    conflict: Mapped[str | None]  # why its patient is in doubt
    # The fields of each `Patient` that its images were corrected from
    former_patients: Mapped[list[list[str]]] = mapped_column(default=list, server_default="[]")
    # The UIDs of other patients' studies with the same pixels, which a person has said are only copies
    accepted_copies: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    purged_at: Mapped[datetime | None]  # retention freed its files, and no image has come since
    state: Mapped[str | None]  # the `StudyState` at its last review, for lists and counts
    changed_at: Mapped[datetime | None] = mapped_column(index=True)  # set until the notice worker reviews it
    header: Mapped[bytes | None] = mapped_column(deferred=True)  # patient and study tags, for notices
    compared_digest: Mapped[str | None]  # of its patient's results, when its comparison was last reviewed
    prior_search_at: Mapped[datetime | None] = mapped_column(index=True)  # when to ask a peer for a prior
    # Whoever uploaded it asked for its images to be sent with its results.
    sends_images: Mapped[bool] = mapped_column(default=False, server_default=false())


class PatientRow(BaseRow):
    """Patient details that some images of a study carry. A study has several only if its images differ."""

    __tablename__ = "patients"

    study_id: Mapped[StudyId]
    patient_id: Mapped[str] = mapped_column(index=True)
    issuer: Mapped[str]
    name: Mapped[str]
    folded_name: Mapped[str] = mapped_column(index=True, server_default="")  # `str.casefold`, for searches
    birth_date: Mapped[str]
    sex: Mapped[str]

    @property
    def details(self) -> Patient:
        return Patient(self.patient_id, self.issuer, self.name, self.birth_date, self.sex)


class SearchTermRow(BaseRow):
    """One entry of `node.ledger.search_index`."""

    __tablename__ = "search_terms"
    __table_args__ = (Index(None, "term", "study_id"), Index(None, "study_id", "term"))

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id", ondelete="CASCADE"))
    term: Mapped[str]


class SeriesRow(BaseRow):
    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("uid", "study_id"),)

    study_id: Mapped[StudyId]
    uid: Mapped[str]
    modality: Mapped[str] = mapped_column(index=True)
    number: Mapped[str]
    description: Mapped[str]
    accepted_by: Mapped[list[str]]  # the analyzers that accept any of its images
    is_quick: Mapped[bool] = mapped_column(default=False, server_default=false())  # all those analyzers are
    priority: Mapped[int | None]  # None if no rule takes it
    passed_over: Mapped[str | None]  # why the rules keep it from the analyzers
    is_uploaded: Mapped[bool] = mapped_column(default=False, server_default=false())  # in the console
    # It was moved or taken out. The row stays for its pixel digests, so that a copy's result can warn of it.
    has_left: Mapped[bool] = mapped_column(default=False, server_default=false())
    copied_to: Mapped[str | None]  # the UID of another patient's study that has the same images


class PixelDigestRow(BaseRow):
    """A digest of one analysed frame. It outlives retention, so that a copy with new UIDs is recognised."""

    __tablename__ = "pixel_digests"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), index=True)
    digest: Mapped[str] = mapped_column(index=True)


class RejectedImageRow(BaseRow):
    """An object that a peer's rejection note names. The note may arrive before its study does."""

    __tablename__ = "rejected_images"
    __table_args__ = (UniqueConstraint("study_uid", "sop_instance_uid"),)

    study_uid: Mapped[str]
    sop_instance_uid: Mapped[str]


class InstanceRow(BaseRow):
    """A stored file. Two files have the same UID only if their pixels or geometry differ."""

    __tablename__ = "instances"

    study_id: Mapped[StudyId]
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), index=True)
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    sop_class_uid: Mapped[str]
    path: Mapped[str] = mapped_column(unique=True)
    size_bytes: Mapped[int]
    sender: Mapped[str]
    is_left_behind: Mapped[bool] = mapped_column(server_default=false())  # its series moved to another study
    received_at: Mapped[datetime]


class JobRow(BaseRow):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "state", "ready_at"),
        _one_job_per_study("ix_jobs_one_waiting", "state IN ('settling', 'queued')"),
        _one_job_per_study("ix_jobs_one_running", "state = 'running'"),
    )

    study_id: Mapped[StudyId]
    state: Mapped[JobState]
    is_quick: Mapped[bool] = mapped_column(server_default=false())  # all its analyzers are quick
    is_backfill: Mapped[bool] = mapped_column(server_default=false())
    priority: Mapped[int]  # its rule's: the highest goes first
    rerun: Mapped[bool] = mapped_column(default=False)  # make new objects even for a known fingerprint
    opened_at: Mapped[datetime]
    quiet_seconds: Mapped[float]
    ready_at: Mapped[datetime]
    attempts: Mapped[int] = mapped_column(default=0)
    interruptions: Mapped[int] = mapped_column(default=0, server_default="0")  # by a crash of the node
    revision: Mapped[int | None]  # the study's, when the job was claimed
    worker: Mapped[str | None]
    lease: Mapped[str | None]  # new at each claim
    lease_ends_at: Mapped[datetime | None]
    folder: Mapped[str | None] = mapped_column(index=True)
    ended_at: Mapped[datetime | None]
    reason: Mapped[str | None]  # why it failed, or gave no result

    study: Mapped[StudyRow] = relationship()


class _Explained:
    """Why a row is in its state."""

    note: Mapped[str | None]  # for people
    reason_code: Mapped[Reason | None]  # for code

    def explain(self, why: Explanation | str | None) -> None:
        """A plain string, such as a peer's answer, has no reason code."""
        self.note, self.reason_code = why if isinstance(why, Explanation) else (why, None)


class _Outgoing:
    """What results and notices have in common: their objects are sent through the outbox."""

    study_id: Mapped[StudyId]
    # The study's, when this was made or confirmed. It is sent only while they are equal.
    revision: Mapped[int]
    header: Mapped[bytes | None]  # the patient and study tags of its objects
    created_at: Mapped[datetime]
    offered_at: Mapped[datetime | None]  # set just before its first object is sent
    is_held: Mapped[bool] = mapped_column(default=False, server_default=false())
    rejection: Mapped[str | None]  # a `RejectionReason`, if it was retracted

    if TYPE_CHECKING:
        objects: Mapped[list["ObjectRow"]]

    @property
    def deliveries(self) -> list["DeliveryRow"]:
        return [delivery for obj in self.objects for delivery in obj.deliveries]

    @property
    def is_held_with_no_destination(self) -> bool:
        """Such a hold shows in no delivery. It only keeps the objects from being retrieved by DICOMweb."""
        return self.is_held and bool(self.objects) and not self.deliveries

    def objects_at(self, destination: str) -> list["ObjectRow"]:
        """Return the objects that a destination may be showing, even if its answer was lost."""
        return [d.object for d in self.deliveries if d.destination == destination and d.may_be_shown]


class ResultRow(_Outgoing, _Explained, BaseRow):
    """One analyzer's result. It refers to no image's row, so that it outlives the images."""

    __tablename__ = "results"
    __table_args__ = (Index(None, "patient_id", "is_comparison", "state"),)

    state: Mapped[ResultState]
    rule: Mapped[str | None]  # the name of the rule that it was made under
    version: Mapped[int | None]  # None if it has no objects
    replaces_id: Mapped[int | None] = mapped_column(ForeignKey("results.id", ondelete="SET NULL"), index=True)
    notify: Mapped[list[str] | None]  # for a decline, the destinations that get a "Not analysed" page
    visit: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)  # what later CTs are compared with
    patient_id: Mapped[str | None]  # only for a result with a visit, and for a comparison
    is_comparison: Mapped[bool] = mapped_column(default=False, server_default=false())
    # Its study was fetched only to be compared with, and nobody has asked for it to be sent.
    is_prior_only: Mapped[bool] = mapped_column(default=False, server_default=false())
    slices_path: Mapped[str | None]  # its file for the console's viewer, until retention frees that
    # The fields of `node.assignments.Provenance`
    analyzer: Mapped[str]
    family: Mapped[str]
    identity: Mapped[str]
    images: Mapped[list[str]] = mapped_column(deferred=True)
    fingerprint: Mapped[str]
    # The fields of `node.assignments.ResultContent`, with `created_at`
    analyzer_version: Mapped[str]
    status: Mapped[Status]
    reason: Mapped[str | None]
    warnings: Mapped[list[str]]
    inputs: Mapped[dict[str, Any]]
    passed_over: Mapped[dict[str, Any]]
    measurements: Mapped[dict[str, Any]]
    scores: Mapped[list[dict[str, Any]]]
    legend: Mapped[dict[str, Any]] = mapped_column(default=dict)

    study: Mapped[StudyRow] = relationship()
    objects: Mapped[list["ObjectRow"]] = relationship(
        back_populates="result", order_by="ObjectRow.id", passive_deletes=True
    )
    sources: Mapped[list["ResultRow"]] = relationship(
        secondary="result_sources",
        primaryjoin="ResultRow.id == ResultSourceRow.result_id",
        secondaryjoin="ResultRow.id == ResultSourceRow.source_id",
    )

    @property
    def is_unreleased(self) -> bool:
        return self.is_held and self.offered_at is None


class ResultSourceRow(BaseRow):
    """A result that a comparison was made from."""

    __tablename__ = "result_sources"

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id", ondelete="CASCADE"), index=True)
    source_id: Mapped[int] = mapped_column(ForeignKey("results.id", ondelete="CASCADE"), index=True)


class NoticeRow(_Outgoing, BaseRow):
    """A withdrawal page, rejection note or "Not analysed" page, with one object; or an upload's images."""

    __tablename__ = "notices"

    kind: Mapped[NoticeKind]
    reasons: Mapped[list[str]]  # the sentences that it gives
    subjects: Mapped[list[str]]  # the SOP Instance UIDs of the objects that it withdraws or rejects
    # It is sent even if the study is blocked or changes, as a retraction must be.
    is_urgent: Mapped[bool] = mapped_column(default=False, server_default=false())
    former_patient_id: Mapped[str | None]  # the one in `header`, if the study has since been given another

    study: Mapped[StudyRow] = relationship()
    objects: Mapped[list["ObjectRow"]] = relationship(back_populates="notice", passive_deletes=True)


class ObjectRow(BaseRow):
    """A DICOM object that the node made, for a result or a notice; or an uploaded image to be sent."""

    __tablename__ = "objects"

    study_id: Mapped[StudyId]
    result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id", ondelete="CASCADE"), index=True)
    notice_id: Mapped[int | None] = mapped_column(ForeignKey("notices.id", ondelete="CASCADE"), index=True)
    kind: Mapped[str]
    sop_class_uid: Mapped[str]
    series_uid: Mapped[str] = mapped_column(index=True)
    sop_instance_uid: Mapped[str] = mapped_column(unique=True)
    series_number: Mapped[int | None]
    description: Mapped[str | None]
    path: Mapped[str] = mapped_column(index=True)
    task: Mapped[str | None]  # of the score that it shows
    research_model: Mapped[str | None]  # the model, if that is a research score
    is_purged: Mapped[bool] = mapped_column(default=False, server_default=false())  # retention freed its file

    result: Mapped[ResultRow | None] = relationship(back_populates="objects")
    notice: Mapped[NoticeRow | None] = relationship(back_populates="objects")
    deliveries: Mapped[list["DeliveryRow"]] = relationship(
        back_populates="object", order_by="DeliveryRow.id", passive_deletes=True
    )

    @property
    def owner(self) -> ResultRow | NoticeRow:
        owner = self.result or self.notice
        assert owner is not None
        return owner


class DeliveryRow(_Explained, BaseRow):
    """The outbox: one object owed to one destination."""

    __tablename__ = "deliveries"
    __table_args__ = (
        UniqueConstraint("object_id", "destination"),
        Index(None, "state", "destination", "due_at"),
        Index(None, "commitment", "destination", "due_at"),
    )

    object_id: Mapped[int] = mapped_column(ForeignKey("objects.id", ondelete="CASCADE"))
    destination: Mapped[str]
    state: Mapped[DeliveryState]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime]  # when to send it, or once it is sent, when to ask for commitment
    offered_at: Mapped[datetime | None]  # from then on, the destination may have a copy
    sent_at: Mapped[datetime | None]
    commitment: Mapped[CommitmentState | None]
    commitment_requests: Mapped[int] = mapped_column(default=0, server_default="0")
    transaction_uid: Mapped[str | None]  # of the latest commitment request
    # An administrator asked for it, so it is sent even if no rule names the destination.
    is_requested: Mapped[bool] = mapped_column(default=False, server_default=false())

    object: Mapped[ObjectRow] = relationship(back_populates="deliveries")

    @property
    def study_id(self) -> int:
        return self.object.study_id

    @property
    def may_be_shown(self) -> bool:
        return self.offered_at is not None and self.state is not DeliveryState.REJECTED


class EventRow(BaseRow):
    """One line of a study's timeline. It contains no patient details."""

    __tablename__ = "events"

    study_id: Mapped[StudyId]
    at: Mapped[datetime]
    actor: Mapped[str]
    message: Mapped[str]


class AuditRow(BaseRow):
    """Who did what. It refers to a study by UID alone, so that it outlives the study."""

    __tablename__ = "audit"

    at: Mapped[datetime] = mapped_column(index=True)
    actor: Mapped[str]
    action: Mapped[str]
    study_uid: Mapped[str | None] = mapped_column(index=True)
    detail: Mapped[str]


class FetchRow(BaseRow):
    """A study that a back-fill retrieves from a peer."""

    __tablename__ = "fetches"
    __table_args__ = (Index(None, "state", "peer", "due_at"),)

    study_uid: Mapped[str] = mapped_column(unique=True)
    peer: Mapped[str]
    send: Mapped[bool]  # otherwise its results are held
    prior_for: Mapped[str | None] = mapped_column(index=True)  # the UID of the study that it is a prior for
    is_begun: Mapped[bool]  # from now on, any image of the study counts as back-fill
    state: Mapped[FetchState]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime]
    note: Mapped[str | None]  # the last error


class ClusterRow(BaseRow):
    """The one row that a ledger on PostgreSQL has about itself."""

    __tablename__ = "cluster"

    token: Mapped[str]  # its data directory has the same, in ledger.id
    terms: Mapped[dict[str, Any] | None]  # digests of the settings that a remote worker must share


class DiscardRow(BaseRow):
    """A file that is no longer needed. The row stays until the file is removed from the disk."""

    __tablename__ = "discards"

    path: Mapped[str]


SCHEMA = BaseRow.metadata  # import it from here, where every table has been declared
