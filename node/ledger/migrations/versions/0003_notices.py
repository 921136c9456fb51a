"""Notices move from `results` to a table of their own, and states get reason codes."""

import json
import re

import sqlalchemy as sa
from alembic import op

from node.ledger.migrations import steps
from node.ledger.migrations.steps import (
    INTEGER,
    JSON,
    STATE,
    TEXT,
    TIME,
    flags,
    optional,
    reference,
    required,
)

revision = "0003"
down_revision = "0002"

SHARED_COLUMNS = "id, study_id, revision, created_at, offered_at, is_held, rejection"

# Schema 0002 stored only the sentence. These are LIKE patterns of its sentences.
REASON_CODES = {
    "results": {
        "The patient's details changed%": "patient_changed",
        "An image that it used came again%": "tags_corrected",
        "Images that it used were moved%": "images_moved",
        "A later analysis of the study%": "not_confirmed",
        "Version % replaces it.": "replaced",
        "An administrator retracted%": "retracted",
        "The result of these images was retracted.": "images_retracted",
        "Version % is fuller.": "fuller_version",
        "These images gave an earlier version%": "already_replaced",
        "The study has changed so often%": "version_limit",
    },
    "deliveries": {
        "% is no longer a destination.%": "not_destination",
        "% no longer says how to call it.": "no_address",
        "It was held back until retention%": "files_freed",
    },
}


def upgrade() -> None:
    _create_notices()
    _link_objects()
    _reshape_results()
    _add_reason_codes()
    steps.add_columns("series", flags("is_quick"))
    op.execute("UPDATE series SET is_quick = (modality <> 'CT')")


def _create_notices() -> None:
    """Each notice keeps the id that it had as a result, so its object can follow it by that id."""
    steps.create_table(
        "notices",
        reference("study_id", "studies"),
        required(INTEGER, "revision"),
        required(TIME, "created_at"),
        optional(TIME, "offered_at"),
        flags("is_held"),
        optional(TEXT, "rejection"),
        required(STATE, "kind"),
        required(JSON, "reasons", "subjects"),
    )
    steps.create_indexes("notices", "study_id")
    op.execute(
        f"INSERT INTO notices ({SHARED_COLUMNS}, kind, subjects, reasons)"
        f" SELECT {SHARED_COLUMNS}, notice, subjects, '[]' FROM results WHERE notice IS NOT NULL"
    )
    _split_reasons()
    if op.get_bind().dialect.name == "postgresql":
        op.execute("SELECT setval(pg_get_serial_sequence('notices', 'id'), max(id)) FROM notices")


def _split_reasons() -> None:
    """A notice's reasons were stored as one text. Split out those of its study's declines.

    Otherwise the node would not know that a destination has been told them, and would send the page again.
    """
    execute = op.get_bind().execute
    declines = sa.text("SELECT reason FROM results WHERE study_id = :study_id AND status = 'declined'")
    notices = execute(sa.text("SELECT id, study_id, reason FROM results WHERE notice IS NOT NULL")).all()
    for notice_id, study_id, text in notices:
        known = sorted(
            filter(None, execute(declines, {"study_id": study_id}).scalars()), key=len, reverse=True
        )
        parts = re.split(f"({'|'.join(map(re.escape, known))})", text) if known else [text]
        reasons = json.dumps([part if part in known else part.strip() for part in parts if part.strip()])
        update = sa.text("UPDATE notices SET reasons = :reasons WHERE id = :id")
        execute(update, {"reasons": reasons, "id": notice_id})


def _link_objects() -> None:
    steps.add_columns("objects", optional(INTEGER, "study_id", "notice_id"))
    op.execute("UPDATE objects SET study_id = (SELECT study_id FROM results WHERE results.id = result_id)")
    with op.batch_alter_table("objects") as objects:
        objects.alter_column("study_id", nullable=False)
        objects.alter_column("result_id", nullable=True)
        for column, table in (("study_id", "studies"), ("notice_id", "notices")):
            objects.create_foreign_key(f"fk_objects_{column}", table, [column], ["id"], ondelete="CASCADE")
            objects.create_index(f"ix_objects_{column}", [column])
    op.execute(
        "UPDATE objects SET notice_id = result_id, result_id = NULL"
        " WHERE result_id IN (SELECT id FROM notices)"
    )


def _reshape_results() -> None:
    op.execute("DELETE FROM results WHERE notice IS NOT NULL")
    op.execute("UPDATE results SET legend = '{}' WHERE legend IS NULL OR legend = 'null'")
    with op.batch_alter_table("results") as results:
        results.drop_column("notice")
        results.drop_column("subjects")
        results.alter_column("standing", new_column_name="state")
        results.alter_column("legend", nullable=False)


def _add_reason_codes() -> None:
    for table, codes in REASON_CODES.items():
        steps.add_columns(table, optional(STATE, "reason_code"))
        update = sa.text(f"UPDATE {table} SET reason_code = :code WHERE note LIKE :pattern")
        op.get_bind().execute(update, [{"pattern": pattern, "code": code} for pattern, code in codes.items()])
