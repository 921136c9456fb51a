"""The schema, for SQLite and PostgreSQL alike. Any change here needs a migration."""

from datetime import datetime
from typing import Annotated, Any

from sqlalchemy import ForeignKey, Index, UniqueConstraint, false, text
from sqlalchemy.orm import Mapped, mapped_column, relationship

from analyzers.results import Status
from node.ledger.columns import BaseRow
from node.lifecycle import CommitmentState, DeliveryState, FetchState, JobState, ResultState


def _one_job_a_study(name: str, where: str) -> Index:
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
    revision: Mapped[int] = mapped_column(default=0)  # counts the changes that could alter a result
    conflict: Mapped[str | None]  # how its images disagree on the patient
    purged_at: Mapped[datetime | None]  # retention freed its files, and no image has come since
    state: Mapped[str | None]  # as last worked out, for lists and counts
    changed_at: Mapped[datetime | None] = mapped_column(index=True)  # until its state and notices catch up
    header: Mapped[bytes | None] = mapped_column(deferred=True)  # its patient and study, for notices


class PatientRow(BaseRow):
    """An identity that images of a study carry."""

    __tablename__ = "patients"

    study_id: Mapped[StudyId]
    patient_id: Mapped[str] = mapped_column(index=True)
    issuer: Mapped[str]
    name: Mapped[str]
    folded_name: Mapped[str] = mapped_column(index=True, server_default="")  # `str.casefold`, for searches
    birth_date: Mapped[str]
    sex: Mapped[str]


class SeriesRow(BaseRow):
    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("uid", "study_id"),)

    study_id: Mapped[StudyId]
    uid: Mapped[str]
    modality: Mapped[str] = mapped_column(index=True)
    number: Mapped[str]
    description: Mapped[str]
    accepted_by: Mapped[list[str]]  # the analyzers that accept any of its images
    priority: Mapped[int | None]  # None if no rule takes it
    passed_over: Mapped[str | None]  # why the rules keep it from the analyzers


class InstanceRow(BaseRow):
    """A stored file. Two share a UID only where their pixels or geometry differ."""

    __tablename__ = "instances"

    study_id: Mapped[StudyId]
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), index=True)
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    sop_class_uid: Mapped[str]
    path: Mapped[str] = mapped_column(unique=True)
    size_bytes: Mapped[int]
    sender: Mapped[str]
    is_left_behind: Mapped[bool] = mapped_column(server_default=false())  # as its series moved away
    received_at: Mapped[datetime]


class JobRow(BaseRow):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "state", "ready_at"),
        _one_job_a_study("ix_jobs_one_waiting", "state IN ('settling', 'queued')"),
        _one_job_a_study("ix_jobs_one_running", "state = 'running'"),
    )

    study_id: Mapped[StudyId]
    state: Mapped[JobState]
    is_quick: Mapped[bool] = mapped_column(server_default=false())  # it holds no CT
    is_backfill: Mapped[bool] = mapped_column(server_default=false())
    priority: Mapped[int]  # its rule's: the highest goes first
    rerun: Mapped[bool] = mapped_column(default=False)  # make new objects even for a known fingerprint
    opened_at: Mapped[datetime]
    quiet_seconds: Mapped[float]
    ready_at: Mapped[datetime]
    attempts: Mapped[int] = mapped_column(default=0)
    interruptions: Mapped[int] = mapped_column(default=0, server_default="0")  # the node died under it
    revision: Mapped[int | None]  # the study's, at the claim
    worker: Mapped[str | None]
    lease: Mapped[str | None]  # new at each claim
    lease_ends_at: Mapped[datetime | None]
    folder: Mapped[str | None] = mapped_column(index=True)
    ended_at: Mapped[datetime | None]
    reason: Mapped[str | None]  # why it failed, or gave no result

    study: Mapped[StudyRow] = relationship()


class ResultRow(BaseRow):
    """It names no row of an image, so its fingerprint can outlive them."""

    __tablename__ = "results"

    study_id: Mapped[StudyId]
    analyzer: Mapped[str]
    analyzer_version: Mapped[str]
    family: Mapped[str]
    rule: Mapped[str | None]  # the name of the rule that it was made under
    identity: Mapped[str]
    fingerprint: Mapped[str]
    status: Mapped[Status]
    reason: Mapped[str | None]
    standing: Mapped[ResultState]
    note: Mapped[str | None]  # why it is not current
    revision: Mapped[int]  # the study's when last confirmed: it is sent only while the two agree
    version: Mapped[int | None]  # if it has objects
    replaces_id: Mapped[int | None] = mapped_column(ForeignKey("results.id", ondelete="SET NULL"), index=True)
    created_at: Mapped[datetime]
    offered_at: Mapped[datetime | None]  # set before its first object leaves
    warnings: Mapped[list[str]]
    inputs: Mapped[dict[str, Any]]
    passed_over: Mapped[dict[str, Any]]
    measurements: Mapped[dict[str, Any]]
    scores: Mapped[list[dict[str, Any]]]
    legend: Mapped[dict[str, Any] | None]  # the labels and units of its measurements
    is_held: Mapped[bool] = mapped_column(default=False, server_default=false())
    rejection: Mapped[str | None]  # why it was retracted
    notice: Mapped[str | None]  # its kind, if this is a notice and no analyzer's result
    subjects: Mapped[list[str] | None]  # the objects that a notice is about
    notify: Mapped[list[str] | None]  # the destinations to tell of a decline
    images: Mapped[list[str]] = mapped_column(deferred=True)

    study: Mapped[StudyRow] = relationship()
    objects: Mapped[list["ObjectRow"]] = relationship(
        back_populates="result", order_by="ObjectRow.id", passive_deletes=True
    )


class ObjectRow(BaseRow):
    __tablename__ = "objects"

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id", ondelete="CASCADE"), index=True)
    kind: Mapped[str]
    sop_class_uid: Mapped[str]
    series_uid: Mapped[str] = mapped_column(index=True)
    sop_instance_uid: Mapped[str] = mapped_column(unique=True)
    series_number: Mapped[int | None]
    description: Mapped[str | None]
    path: Mapped[str] = mapped_column(index=True)
    task: Mapped[str | None]  # of the score that it shows
    research_model: Mapped[str | None]  # if that is a research score
    is_purged: Mapped[bool] = mapped_column(default=False, server_default=false())  # its file was freed

    result: Mapped[ResultRow] = relationship(back_populates="objects")
    deliveries: Mapped[list["DeliveryRow"]] = relationship(
        back_populates="object", order_by="DeliveryRow.id", passive_deletes=True
    )


class DeliveryRow(BaseRow):
    """The outbox: one object for one destination."""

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
    due_at: Mapped[datetime]
    offered_at: Mapped[datetime | None]  # from then on, the destination may hold it
    sent_at: Mapped[datetime | None]
    note: Mapped[str | None]  # the last error or warning
    commitment: Mapped[
        CommitmentState | None
    ]  # where the peer is asked for it; `due_at` then says when to ask
    commitment_requests: Mapped[int] = mapped_column(default=0, server_default="0")
    transaction_uid: Mapped[str | None]  # of the latest request

    object: Mapped[ObjectRow] = relationship(back_populates="deliveries")


class EventRow(BaseRow):
    """A study's timeline. It holds no patient details."""

    __tablename__ = "events"

    study_id: Mapped[StudyId]
    at: Mapped[datetime]
    actor: Mapped[str]
    message: Mapped[str]


class AuditRow(BaseRow):
    """Who did what. It names a study by UID alone, and so outlives it."""

    __tablename__ = "audit"

    at: Mapped[datetime] = mapped_column(index=True)
    actor: Mapped[str]
    action: Mapped[str]
    study_uid: Mapped[str | None] = mapped_column(index=True)
    detail: Mapped[str]


class FetchRow(BaseRow):
    """A study that was asked for from a peer."""

    __tablename__ = "fetches"
    __table_args__ = (Index(None, "state", "peer", "due_at"),)

    study_uid: Mapped[str] = mapped_column(unique=True)
    peer: Mapped[str]
    send: Mapped[bool]  # otherwise its results are held
    is_begun: Mapped[bool]  # whatever of the study arrives from now on is back-fill
    state: Mapped[FetchState]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime]
    note: Mapped[str | None]  # the last error


class ClusterRow(BaseRow):
    """The one row of a ledger that lies apart from its data directory."""

    __tablename__ = "cluster"

    token: Mapped[str]  # the data directory holds the same
    terms: Mapped[dict[str, Any] | None]  # that a remote worker must match


class DiscardRow(BaseRow):
    """A file that the ledger has let go of, until it is removed from the disk."""

    __tablename__ = "discards"

    path: Mapped[str]


SCHEMA = BaseRow.metadata  # whole only here, once every table is declared
