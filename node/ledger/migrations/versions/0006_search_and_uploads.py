"""The search index, and the uploads whose images are sent with their results."""

import sqlalchemy as sa
from alembic import op

from node.ledger.migrations import steps
from node.ledger.migrations.steps import TEXT, flags, reference, required
from node.ledger.search_index import terms_of

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    steps.add_columns("studies", flags("sends_images"))
    # A study that has only a held-back score is now done, so each held study is reviewed again.
    op.execute("UPDATE studies SET changed_at = last_received_at WHERE state = 'held' AND changed_at IS NULL")
    table = steps.create_table("search_terms", reference("study_id", "studies"), required(TEXT, "term"))
    query = (
        "SELECT study_id, name, patient_id, accession_number FROM patients JOIN studies s ON s.id = study_id"
    )
    for batch in op.get_bind().execute(sa.text(query)).partitions(1000):
        terms = [(study_id, term) for study_id, name, *numbers in batch for term in terms_of([name], numbers)]
        op.bulk_insert(table, [{"study_id": study_id, "term": term} for study_id, term in terms])
    steps.create_indexes("search_terms", ("term", "study_id"), ("study_id", "term"))
