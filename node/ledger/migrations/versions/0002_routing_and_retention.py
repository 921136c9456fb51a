"""Rules, searches, retention, back-fills, the audit trail and PostgreSQL."""

import sqlalchemy as sa
from alembic import op

from node.ledger.migrations import steps
from node.ledger.migrations.steps import BOOLEAN, BYTES, INTEGER, STATE, TIME, flags, optional, required

revision = "0002"
down_revision = "0001"

TEXT, JSON = sa.Text(), sa.JSON()  # `_text_as_in_sqlite` sets their collation


def upgrade() -> None:
    _searches()
    _routing()
    _retention()
    _notices()
    _commitment()
    _fetches()
    _audit()
    steps.create_table("cluster", required(TEXT, "token"), optional(JSON, "terms"))
    if op.get_bind().dialect.name == "postgresql":
        _text_as_in_sqlite()


def _searches() -> None:
    steps.add_columns("studies", required(TEXT, "dicom_study_id", "referring_physician", server_default=""))
    steps.add_columns("patients", required(TEXT, "folded_name", server_default=""))
    connection = op.get_bind()
    for patient_id, name in connection.execute(sa.text("SELECT id, name FROM patients")).all():
        fold = sa.text("UPDATE patients SET folded_name = :name WHERE id = :id")
        connection.execute(fold, {"name": name.casefold(), "id": patient_id})
    op.drop_index("ix_patients_name", "patients")
    op.create_index("ix_patients_folded_name", "patients", ["folded_name"])
    op.create_index("ix_series_modality", "series", ["modality"])
    op.create_index("ix_objects_series_uid", "objects", ["series_uid"])


def _routing() -> None:
    steps.add_columns("series", optional(INTEGER, "priority"))
    op.execute("UPDATE series SET priority = 0 WHERE CAST(accepted_by AS TEXT) <> '[]'")
    steps.add_columns("jobs", flags("is_quick", "is_backfill"))
    op.execute("UPDATE jobs SET is_quick = (priority > 0), priority = 0")
    steps.add_columns("jobs", required(INTEGER, "interruptions", server_default="0"))
    steps.add_columns("results", optional(JSON, "legend"), optional(TEXT, "rule"))


def _retention() -> None:
    steps.add_columns("studies", optional(TIME, "purged_at"))
    steps.create_indexes("studies", ("purged_at", "last_received_at"))
    steps.add_columns("objects", flags("is_purged"))
    steps.create_table("discards", required(TEXT, "path"))


def _notices() -> None:
    steps.add_columns(
        "studies", optional(TEXT, "state"), optional(TIME, "changed_at"), optional(BYTES, "header")
    )
    op.execute("UPDATE studies SET changed_at = last_received_at")
    steps.create_indexes("studies", ("state", "last_received_at"), "changed_at")
    steps.add_columns("instances", flags("is_left_behind"))
    steps.add_columns("series", optional(TEXT, "passed_over"))
    steps.add_columns(
        "results",
        flags("is_held"),
        optional(TEXT, "rejection", "notice"),
        optional(JSON, "subjects", "notify"),
    )
    steps.add_columns("objects", optional(INTEGER, "series_number"), optional(TEXT, "description"))
    steps.create_indexes("objects", "path")
    steps.add_columns("deliveries", optional(TIME, "offered_at"))
    op.execute(
        "UPDATE results SET is_held = TRUE WHERE id IN (SELECT result_id FROM objects"
        " JOIN deliveries ON object_id = objects.id WHERE state = 'held')"
    )
    op.execute(  # a pending one may have been on its way when the node stopped
        "UPDATE deliveries SET offered_at = (SELECT results.offered_at FROM results"
        " JOIN objects ON result_id = results.id WHERE objects.id = object_id)"
        " WHERE attempts > 0 OR state = 'pending'"
    )


def _commitment() -> None:
    requests = required(INTEGER, "commitment_requests", server_default="0")
    steps.add_columns(
        "deliveries", optional(STATE, "commitment"), requests, optional(TEXT, "transaction_uid")
    )
    steps.create_indexes("deliveries", ("commitment", "destination", "due_at"))


def _fetches() -> None:
    steps.create_table(
        "fetches",
        required(TEXT, "study_uid", "peer"),
        required(BOOLEAN, "send", "is_begun"),
        required(STATE, "state"),
        required(INTEGER, "attempts"),
        required(TIME, "due_at"),
        optional(TEXT, "note"),
        unique=("study_uid",),
    )
    steps.create_indexes("fetches", ("state", "peer", "due_at"))


def _text_as_in_sqlite() -> None:
    """Sort by code point: in a language's order, no index could find the beginning of a name."""
    tables = "studies patients series instances jobs results objects deliveries events audit fetches discards"
    found = sa.inspect(op.get_bind()).get_multi_columns(filter_names=[*tables.split(), "cluster"])
    for (_, table), columns in found.items():
        names = [column["name"] for column in columns if isinstance(column["type"], sa.Text | sa.JSON)]
        op.execute(f"ALTER TABLE {table} " + ", ".join(f'ALTER "{n}" TYPE text COLLATE "C"' for n in names))


def _audit() -> None:
    steps.create_table(
        "audit",
        required(TIME, "at"),
        required(TEXT, "actor", "action"),
        optional(TEXT, "study_uid"),
        required(TEXT, "detail"),
    )
    steps.create_indexes("audit", "at", "study_uid")
