"""The first ledger."""

import sqlalchemy as sa
from alembic import op

from node.ledger.migrations import steps
from node.ledger.migrations.steps import BOOLEAN, INTEGER, STATE, TIME, optional, reference, required

revision = "0001"
down_revision = None

TEXT, JSON = sa.Text(), sa.JSON()  # the next migration sets their collation


def upgrade() -> None:
    steps.create_table(
        "studies",
        required(TEXT, "uid", "accession_number", "date", "time", "description"),
        required(TIME, "first_received_at", "last_received_at"),
        required(INTEGER, "revision"),
        optional(TEXT, "conflict"),
        unique=("uid",),
    )
    steps.create_indexes("studies", "accession_number", "date", "last_received_at")
    steps.create_table(
        "events", reference("study_id", "studies"), required(TIME, "at"), required(TEXT, "actor", "message")
    )
    steps.create_indexes("events", "study_id")
    steps.create_table(
        "jobs",
        reference("study_id", "studies"),
        required(STATE, "state"),
        required(INTEGER, "priority"),
        required(BOOLEAN, "rerun"),
        required(TIME, "opened_at"),
        required(sa.Double(), "quiet_seconds"),
        required(TIME, "ready_at"),
        required(INTEGER, "attempts"),
        optional(INTEGER, "revision"),
        optional(TEXT, "worker", "lease"),
        optional(TIME, "lease_ends_at"),
        optional(TEXT, "folder"),
        optional(TIME, "ended_at"),
        optional(TEXT, "reason"),
    )
    steps.create_indexes("jobs", "folder")
    for name, states in (("running", "= 'running'"), ("waiting", "IN ('settling', 'queued')")):
        where = sa.text(f"state {states}")
        op.create_index(
            f"ix_jobs_one_{name}",
            "jobs",
            ["study_id"],
            unique=True,
            sqlite_where=where,
            postgresql_where=where,
        )
    steps.create_indexes("jobs", ("state", "ready_at"), "study_id")
    details = required(TEXT, "patient_id", "issuer", "name", "birth_date", "sex")
    steps.create_table("patients", reference("study_id", "studies"), details)
    steps.create_indexes("patients", "name", "patient_id", "study_id")
    steps.create_table(
        "results",
        reference("study_id", "studies"),
        required(TEXT, "analyzer", "analyzer_version", "family", "identity", "fingerprint"),
        required(STATE, "status"),
        optional(TEXT, "reason"),
        required(STATE, "standing"),
        optional(TEXT, "note"),
        required(INTEGER, "revision"),
        optional(INTEGER, "version"),
        reference("replaces_id", "results", "SET NULL"),
        required(TIME, "created_at"),
        optional(TIME, "offered_at"),
        required(JSON, "warnings", "inputs", "passed_over", "measurements", "scores", "images"),
    )
    steps.create_indexes("results", "replaces_id", "study_id")
    steps.create_table(
        "series",
        reference("study_id", "studies"),
        required(TEXT, "uid", "modality", "number", "description"),
        required(JSON, "accepted_by"),
        unique=("uid", "study_id"),
    )
    steps.create_indexes("series", "study_id")
    steps.create_table(
        "instances",
        reference("study_id", "studies"),
        reference("series_id", "series"),
        reference("patient_id", "patients", on_delete=None),
        required(TEXT, "sop_instance_uid", "sop_class_uid", "path"),
        required(INTEGER, "size_bytes"),
        required(TEXT, "sender"),
        required(TIME, "received_at"),
        unique=("path",),
    )
    steps.create_indexes("instances", "patient_id", "series_id", "sop_instance_uid", "study_id")
    steps.create_table(
        "objects",
        reference("result_id", "results"),
        required(TEXT, "kind", "sop_class_uid", "series_uid", "sop_instance_uid", "path"),
        optional(TEXT, "task", "research_model"),
        unique=("sop_instance_uid",),
    )
    steps.create_indexes("objects", "result_id")
    steps.create_table(
        "deliveries",
        reference("object_id", "objects"),
        required(TEXT, "destination"),
        required(STATE, "state"),
        required(INTEGER, "attempts"),
        required(TIME, "due_at"),
        optional(TIME, "sent_at"),
        optional(TEXT, "note"),
        unique=("object_id", "destination"),
    )
    steps.create_indexes("deliveries", ("state", "destination", "due_at"))
