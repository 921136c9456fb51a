"""What is said of the declines among one study's rows. The ledger keeps those of its latest job."""

from collections.abc import Collection, Sequence
from itertools import groupby

from sqlalchemy import select
from sqlalchemy.orm import load_only

from analyzers.results import Status
from node.ledger.database import Transaction
from node.ledger.tables import ResultRow
from node.results.declines import Answer, superseded
from node.work.assignments import Standing


def superseded_ids(rows: Sequence[ResultRow]) -> set[int]:
    """Return the declines that a fallback has answered: in the same job, or with a result that stands."""
    revisions = {row.revision for row in rows if row.status is Status.DECLINED}
    latest = [row for row in rows if row.revision in revisions or row.standing is Standing.CURRENT]
    answers = [Answer(row.analyzer, row.family, row.status) for row in latest]
    return {row.id for row, is_superseded in zip(latest, superseded(answers), strict=True) if is_superseded}


def superseded_in(ledger: Transaction, study_ids: Collection[int]) -> set[int]:
    """Return the superseded declines of many studies, without loading their measurements."""
    columns = (ResultRow.analyzer, ResultRow.family, ResultRow.status, ResultRow.standing, ResultRow.revision)
    query = select(ResultRow).options(load_only(ResultRow.study_id, *columns))
    rows = ledger.scalars(
        query.where(ResultRow.study_id.in_(study_ids)).order_by(ResultRow.study_id, ResultRow.id)
    )
    by_study = groupby(rows, lambda row: row.study_id)
    return {result_id for _, of_study in by_study for result_id in superseded_ids(list(of_study))}


def reasons(rows: Sequence[ResultRow], revision: int, withdrawn: Collection[ResultRow] = ()) -> list[str]:
    """Return why each family declined at this revision, and why the analyzers of `withdrawn` results did."""
    hidden, analyzers = superseded_ids(rows), {row.analyzer for row in withdrawn}
    declined = (row for row in rows if row.status is Status.DECLINED and row.revision == revision)
    shown = (row for row in declined if row.id not in hidden or row.analyzer in analyzers)
    return list(dict.fromkeys(row.reason for row in shown if row.reason))
