"""A ledger of the first schema, with studies in each state, opens whole."""

from alembic import command
from alembic.config import Config
from pydicom.uid import generate_uid
from sqlalchemy import MetaData, create_engine, select, text

from node.ledger import admin_actions, reports, search_index
from node.ledger.tables import PatientRow, StudyRow
from tests.node import tiny


def as_first_schema(path):
    """Rewrite a ledger with the tables and columns of 0001 alone, where priority marked a quick job."""
    first = path.with_name("first.sqlite")
    engine = create_engine(f"sqlite:///{first}")
    with engine.begin() as connection:
        connection.execute(text("ATTACH :path AS new"), {"path": str(path)})
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "node.ledger:migrations")
        command.upgrade(config, "0001")
        (schema := MetaData()).reflect(connection)
        for table in (table for table in schema.sorted_tables if table.name != "alembic_version"):
            columns = ", ".join(table.columns.keys()).replace("standing", "state")
            connection.execute(text(f"INSERT INTO {table.name} SELECT {columns} FROM new.{table.name}"))
        connection.execute(text("UPDATE jobs SET priority = 10 WHERE state = 'settling'"))
    engine.dispose()
    first.replace(path)


def test_every_study_keeps_its_state_and_its_work_goes_on(make_bench):
    old = make_bench()
    uids = sent, held, pending, settling = [generate_uid() for _ in range(4)]
    old.analyse(pair := tiny.make_pair(sent))
    old.deliver()
    old.analyse(tiny.make_pair(held), delivery="hold")
    old.analyse(tiny.make_pair(pending))
    old.receive(tiny.make_pair(settling))
    before = [old.report(uid) for uid in uids]
    old.ledger.close()
    as_first_schema(old.ledger.path)

    bench = make_bench()
    bench.now = old.now

    for was, uid in zip(before, uids, strict=True):
        now = bench.report(uid)
        assert (now.state, now.series, now.events) == (was.state, was.series, was.events)
        assert [r.measurements for r in now.results] == [r.measurements for r in was.results]
    assert [study.state for study in before] == ["done", "held", "sending", "settling"]
    assert set(bench.do(lambda ledger: ledger.scalars(select(PatientRow.folded_name)).all())) == {
        "müller^zoë"
    }
    with bench.ledger.read() as ledger:
        found = select(StudyRow.uid).where(search_index.typed_clause(ledger, "muller, z"))
        assert set(ledger.scalars(found)) == set(uids)
    bench.analyse()
    assert {dataset.StudyInstanceUID for dataset in bench.deliver()} == {pending, settling}
    bench.do(lambda ledger: admin_actions.release(ledger, reports.find(ledger, held), "admin"))
    assert {dataset.StudyInstanceUID for dataset in bench.deliver()} == {held}
    bench.analyse(tiny.changed(pair, AccessionNumber="CORRECTED"))
    assert bench.versions(sent)[-1][1] == 2
