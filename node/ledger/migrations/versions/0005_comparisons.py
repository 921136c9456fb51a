"""The visit of each CT result, the results that each comparison was made from, and the fetching of priors."""

from node.ledger.migrations import steps
from node.ledger.migrations.steps import JSON, TEXT, TIME, flags, optional, reference

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    steps.add_columns("results", optional(JSON, "visit"), optional(TEXT, "patient_id", "slices_path"))
    steps.add_columns("results", flags("is_comparison", "is_prior_only"))
    steps.add_columns("studies", optional(TEXT, "compared_digest"), optional(TIME, "prior_search_at"))
    steps.add_columns("fetches", optional(TEXT, "prior_for"))
    steps.create_table("result_sources", reference("result_id", "results"), reference("source_id", "results"))
    steps.create_indexes("results", ("patient_id", "is_comparison", "state"))
    steps.create_indexes("studies", "prior_search_at")
    steps.create_indexes("fetches", "prior_for")
    steps.create_indexes("result_sources", "result_id", "source_id")
