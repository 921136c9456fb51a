"""The search index, and the uploads whose images are sent with their results."""

import sqlalchemy as sa
from alembic import op

from node.ledger.search_index import terms_of

revision = "0006"
down_revision = "0005"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column(
        "studies", sa.Column("sends_images", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    # A study that has only a held-back score is now done, so each held study is reviewed again.
    op.execute("UPDATE studies SET changed_at = last_received_at WHERE state = 'held' AND changed_at IS NULL")
    table = op.create_table(
        "search_terms",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("study_id", INTEGER, nullable=False),
        sa.Column("term", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_search_terms"),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], "fk_search_terms_study_id", ondelete="CASCADE"),
    )
    query = (
        "SELECT study_id, name, patient_id, accession_number FROM patients JOIN studies s ON s.id = study_id"
    )
    for batch in op.get_bind().execute(sa.text(query)).partitions(1000):
        terms = [(study_id, term) for study_id, name, *numbers in batch for term in terms_of([name], numbers)]
        op.bulk_insert(table, [{"study_id": study_id, "term": term} for study_id, term in terms])
    for columns in (["term", "study_id"], ["study_id", "term"]):
        op.create_index("_".join(["ix_search_terms", *columns]), "search_terms", columns)
