"""Former patients, pixel digests, rejected images, uploads, and the patient of each result and notice."""

from alembic import op

from node.ledger.migrations import steps
from node.ledger.migrations.steps import BYTES, JSON, TEXT, flags, optional, reference, required

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    steps.add_columns("studies", required(JSON, "former_patients", "accepted_copies", server_default="[]"))
    steps.add_columns("series", optional(TEXT, "copied_to"), flags("is_uploaded", "has_left"))
    steps.add_columns("notices", flags("is_urgent"))
    steps.add_columns("deliveries", flags("is_requested"))
    steps.add_columns("results", optional(BYTES, "header"))
    steps.add_columns("notices", optional(BYTES, "header"), optional(TEXT, "former_patient_id"))
    # Only a current result is known to have the patient that its study's last job read.
    op.execute(
        "UPDATE results SET header = (SELECT header FROM studies WHERE studies.id = study_id)"
        " WHERE state = 'current' AND version IS NOT NULL"
    )
    steps.create_table("pixel_digests", reference("series_id", "series"), required(TEXT, "digest"))
    steps.create_indexes("pixel_digests", "series_id", "digest")
    uids = ("study_uid", "sop_instance_uid")
    steps.create_table("rejected_images", required(TEXT, *uids), unique=uids)
