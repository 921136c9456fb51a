"""The visit of each CT result, the results that each comparison was made from, and the fetching of priors."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
JSON = sa.JSON().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("results", sa.Column("visit", JSON))
    for column in ("patient_id", "slices_path"):
        op.add_column("results", sa.Column(column, TEXT))
    for column in ("is_comparison", "is_prior_only"):
        op.add_column("results", sa.Column(column, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("studies", sa.Column("compared_digest", TEXT))
    op.add_column("studies", sa.Column("prior_search_at", sa.DateTime()))
    op.add_column("fetches", sa.Column("prior_for", TEXT))
    op.create_table(
        "result_sources",
        sa.Column("id", INTEGER, nullable=False),
        *(sa.Column(column, INTEGER, nullable=False) for column in ("result_id", "source_id")),
        sa.PrimaryKeyConstraint("id", name="pk_result_sources"),
        *(
            sa.ForeignKeyConstraint(
                [column], ["results.id"], f"fk_result_sources_{column}", ondelete="CASCADE"
            )
            for column in ("result_id", "source_id")
        ),
    )
    for table, *columns in (
        ("results", "patient_id", "is_comparison", "state"),
        ("studies", "prior_search_at"),
        ("fetches", "prior_for"),
        ("result_sources", "result_id"),
        ("result_sources", "source_id"),
    ):
        op.create_index("_".join(["ix", table, *columns]), table, columns)
