"""Former patients, pixel digests, rejected images, uploads, and the patient of each result and notice."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
JSON = sa.JSON().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    for column in ("former_patients", "accepted_copies"):
        op.add_column("studies", sa.Column(column, JSON, nullable=False, server_default="[]"))
    op.add_column("series", sa.Column("copied_to", TEXT))
    for table, column in (
        ("series", "is_uploaded"),
        ("series", "has_left"),
        ("notices", "is_urgent"),
        ("deliveries", "is_requested"),
    ):
        op.add_column(table, sa.Column(column, sa.Boolean(), nullable=False, server_default=sa.false()))
    for table in ("results", "notices"):
        op.add_column(table, sa.Column("header", sa.LargeBinary()))
    op.add_column("notices", sa.Column("former_patient_id", TEXT))
    # Only a current result is known to have the patient that its study's last job read.
    op.execute(
        "UPDATE results SET header = (SELECT header FROM studies WHERE studies.id = study_id)"
        " WHERE state = 'current' AND version IS NOT NULL"
    )
    op.create_table(
        "pixel_digests",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("series_id", INTEGER, nullable=False),
        sa.Column("digest", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_pixel_digests"),
        sa.ForeignKeyConstraint(
            ["series_id"], ["series.id"], "fk_pixel_digests_series_id", ondelete="CASCADE"
        ),
    )
    for column in ("series_id", "digest"):
        op.create_index(f"ix_pixel_digests_{column}", "pixel_digests", [column])
    op.create_table(
        "rejected_images",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("study_uid", TEXT, nullable=False),
        sa.Column("sop_instance_uid", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_rejected_images"),
        sa.UniqueConstraint(
            "study_uid", "sop_instance_uid", name="uq_rejected_images_study_uid_sop_instance_uid"
        ),
    )
