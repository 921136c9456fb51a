"""Behaviour specific to PostgreSQL. `pytest --postgresql` also runs the ledger's general tests on it."""

import math
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from secrets import token_hex
from threading import Barrier

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from pydicom.uid import generate_uid
from sqlalchemy import func, insert, select, text, update
from sqlalchemy.exc import DatabaseError, OperationalError

from node.errors import NoSpaceError, StartError
from node.intake.receiving import Intake
from node.ledger import jobs, search_index
from node.ledger.database import Ledger
from node.ledger.matching import NameMatch, WildcardMatch
from node.ledger.tables import SCHEMA, AuditRow, InstanceRow, JobRow, PatientRow, ResultRow, StudyRow
from node.retention import RetentionWorker
from node.site import Site
from node.workers.scheduler import Scheduler
from tests.cluster.servers import PASSWORD
from tests.node import tiny
from tests.node.bench import Bench, run
from tests.peers import free_port, write_config

pytestmark = pytest.mark.slow


def second_connection(bench):
    """Open the same ledger as a separate process would."""
    return closing(Ledger(bench.config.data_dir, url=bench.config.ledger))


def count(ledger, row):
    return ledger.scalar(select(func.count(row.id)))


def test_the_migrations_give_the_schema_that_the_code_expects(bench):
    with bench.ledger.read() as ledger:
        context = MigrationContext.configure(ledger.connection(), opts={"compare_type": False})
        assert compare_metadata(context, SCHEMA) == []
        columns = "information_schema.columns WHERE table_schema = 'public' AND data_type IN ('text', 'json')"
        assert ledger.scalars(text(f"SELECT DISTINCT collation_name FROM {columns}")).all() == ["C"]


def test_first_images_of_one_study_from_many_processes_at_once_are_all_stored(bench, uid):
    images = tiny.make_series(uid, slices=6)
    together = Barrier(2 * len(images))

    def receive(image):
        with second_connection(bench) as ledger:
            intake = Intake(Site(bench.config, bench.analyzers, ledger))
            together.wait(60)
            intake.receive([tiny.as_bytes(image)], "PACS")

    with ThreadPoolExecutor(together.parties) as pool:
        list(pool.map(receive, images * 2))
    with bench.ledger.read() as ledger:
        assert [count(ledger, row) for row in (StudyRow, PatientRow, JobRow, InstanceRow)] == [1, 1, 1, 6]
        assert ledger.find_study(uid).revision == len(bench.stored_files()) == 6


def test_writers_that_take_studies_in_opposite_orders_neither_deadlock_nor_lose_an_update(bench):
    uids = [generate_uid(), generate_uid()]
    bench.receive([tiny.dose_screen(uid) for uid in uids])

    def add_twenty(order):
        with second_connection(bench) as ledger:
            for _ in range(20):
                with ledger.write() as rows:
                    for uid in order:
                        rows.find_study(uid).revision += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_twenty, [uids, uids[::-1]] * 2))
    assert bench.do(lambda ledger: ledger.scalars(select(StudyRow.revision)).all()) == [80, 80]


def test_a_reader_sees_a_snapshot_and_blocks_no_writer(bench, uid):
    bench.receive([tiny.dose_screen(uid)])
    with bench.ledger.read() as ledger:
        assert ledger.find_study(uid)
        bench.receive([tiny.dose_screen(uid)])
        assert count(ledger, InstanceRow) == 1


def test_the_ledger_uses_the_servers_clock(bench, url):
    with psycopg.connect(url) as admin:  # a clock that is a day fast, in another time zone
        fast = "SELECT pg_catalog.clock_timestamp() + interval '24 hours'"
        admin.execute(f"CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql AS $${fast}$$")
        for setting in ("search_path = public, pg_catalog", "timezone = 'Asia/Tokyo'"):
            admin.execute(f"ALTER DATABASE {admin.info.dbname} SET {setting}")
    with second_connection(bench) as ledger, ledger.write() as rows:
        assert abs(rows.now - datetime.now(UTC) - timedelta(days=1)) < timedelta(minutes=10)


def test_odd_characters_and_numbers_are_kept_or_searched_for_without_an_error(bench, uid):
    bench.analyse(tiny.make_pair(uid, PatientName="O'Br\0ien^100%_😀"))
    with bench.ledger.write() as ledger:
        ledger.audit("a\0b\udc80", "read")
        ledger.execute(update(ResultRow).values(measurements={"nul\0": math.nan}))
    with bench.ledger.read() as ledger:
        assert ledger.scalar(select(AuditRow.actor).filter_by(action="read")) == "a\ufffdb?"
        assert math.isnan(ledger.scalar(select(ResultRow.measurements))["nul\0"])
        for typed, found in (("o'br 100%_😀", [uid]), ("o%", []), ("\0", []), ("\\", [])):
            assert (
                ledger.scalars(select(StudyRow.uid).where(search_index.typed_clause(ledger, typed))).all()
                == found
            )


@pytest.mark.parametrize(
    ("pattern", "fits"),
    [("émile^(JR.)*", True), ("ÉMILE^?jr.)[x]", True), ("émile", False), ("émile^(j..)*", False)],
)
def test_a_name_with_no_case_folded_column_matches_in_any_case(bench, uid, pattern, fits):
    bench.receive([tiny.dose_screen(uid, ReferringPhysicianName="Émile^(Jr.)[X]")])
    found = select(StudyRow.uid).where(NameMatch(pattern).clause(StudyRow.referring_physician))
    assert bench.do(lambda ledger: ledger.scalar(found)) == (uid if fits else None)


@pytest.mark.parametrize("column", [PatientRow.folded_name, PatientRow.patient_id, StudyRow.accession_number])
def test_a_prefix_is_found_by_its_index_in_a_database_that_sorts_as_english(bench, column):
    with bench.ledger.read() as ledger:
        assert ledger.scalar(text("SELECT 'a' < 'B'"))
        ledger.execute(text("SET LOCAL enable_seqscan = off"))
        query = select(column).where(WildcardMatch(("mü*",)).clause(column)).compile(ledger.bind)
        plan = ledger.connection().exec_driver_sql(f"EXPLAIN {query}", query.params).scalars().all()
    assert f"Index Cond: (({column.key} >= 'mü'" in "".join(plan)


@pytest.mark.parametrize(
    "statement",
    [
        update(PatientRow).values(sex=None),  # DETAIL gives the whole row
        insert(AuditRow).values(actor=select(PatientRow.name).scalar_subquery()),
        text("SELECT CAST(name AS integer) FROM patients"),
    ],
)
def test_no_error_quotes_a_patient(bench, uid, statement):
    bench.receive([tiny.dose_screen(uid)])
    with pytest.raises(DatabaseError) as raised:
        bench.do(lambda ledger: ledger.execute(statement))
    assert "Müller" not in "".join(traceback.format_exception(raised.value))


def test_an_id_too_long_for_an_index_is_refused_and_leaves_no_file(bench, uid):
    with pytest.warns(UserWarning, match="length"):
        image = tiny.dose_screen(uid, PatientID=token_hex(3000))
    with pytest.raises(NoSpaceError, match="ix_patients_patient_id"):
        bench.receive([image])
    assert bench.stored_files() == []


def test_while_the_server_is_down_images_are_refused_and_no_lease_or_file_is_lost(bench, postgresql, uid):
    bench.receive(tiny.make_pair(uid))
    (scheduler := Scheduler(bench.site)).advance()
    assignment, image = bench.claim(worker="far away"), tiny.dose_screen(generate_uid())
    postgresql.crash()
    try:
        with pytest.raises(NoSpaceError, match="The ledger cannot be written") as raised:
            bench.receive([image])
        assert not scheduler.advance()
    finally:
        postgresql.start()
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    bench.now += timedelta(seconds=2 * jobs.LEASE_SECONDS)
    assert scheduler.advance()
    bench.finish(assignment)
    bench.receive([image])
    RetentionWorker(bench.site).free_studies()
    assert len(bench.stored_files()) == 2 * tiny.SLICES + 1
    assert list(bench.site.data.scratch.iterdir()) == []


def test_only_one_node_writes_even_with_a_copy_of_the_folder_and_after_a_restart(bench, postgresql):
    with second_connection(bench) as first, second_connection(bench) as second:
        for ledger in (first, second):
            ledger.database.lock_for_serving()
        first.upgrade()
        with pytest.raises(StartError, match="another node is serving it"):
            second.upgrade()
        postgresql.crash()
        postgresql.start()
        second.upgrade()
        with (
            ExitStack() as stack,
            pytest.raises(OperationalError, match="another node is serving it"),
        ):
            stack.enter_context(first.write())


def test_a_folder_and_a_ledger_that_do_not_belong_together_are_refused_and_left_alone(
    bench, postgresql, tmp_path_factory, url, uid
):
    bench.receive(tiny.make_series(uid, slices=2))
    own, unmounted = bench.config_file.parent, tmp_path_factory.mktemp("unmounted")
    (on_sqlite := Bench(tmp_path_factory.mktemp("sqlite"))).ledger.close()
    for folder, settings, advice in (
        (own, {"ledger": postgresql.new_database()}, "belongs to another ledger"),
        (own, {}, "belongs to a ledger on PostgreSQL"),
        (unmounted, {"ledger": url}, "Mount the share"),
        (on_sqlite.config_file.parent, {"ledger": postgresql.new_database()}, "parenchyma move-ledger"),
    ):
        with pytest.raises(StartError, match=advice):
            Bench(folder, **settings)
        ended = run("studies", "delete", uid, "--yes", "--force", "--config", folder / "parenchyma.yaml")
        assert (ended.exit_code, advice in ended.stderr) == (1, True)
    assert (len(bench.stored_files()), bench.report(uid).state) == (2, "settling")


def test_a_backup_needs_no_server_and_can_be_restored_to_postgresql(bench, postgresql, tmp_path_factory, url):
    analysed, waiting, restored = generate_uid(), generate_uid(), tmp_path_factory.mktemp("restored")
    bench.analyse(tiny.make_pair(analysed))
    bench.receive(tiny.make_pair(waiting))
    assert run("backup", restored / "data", "--config", bench.config_file).exit_code == 0
    refused = run("move-ledger", "--config", write_config(restored, 1, ledger=url))
    assert (refused.exit_code, "already holds studies" in refused.stderr) == (1, True)
    moved = run(
        "move-ledger", "--config", write_config(restored, 1, ledger=(new := postgresql.new_database()))
    )
    assert "with 2 studies" in moved.stdout
    with closing((copy := Bench(restored, ledger=new)).ledger):
        copy.now = bench.now
        assert copy.report(analysed) == bench.report(analysed)
        assert copy.deliver() == []
        assert run("studies", "resume", "--yes", "--config", copy.config_file).exit_code == 0
        assert copy.deliver() == bench.deliver() != []
        copy.analyse()  # its new rows take ids after those that were moved
        assert copy.versions(waiting) == [("tiny_pair", 1, "current")]


def test_a_move_that_was_interrupted_at_its_last_step_says_how_to_finish_it(postgresql, tmp_path, uid):
    def move():
        return run("move-ledger", "--config", write_config(tmp_path, 1, ledger=postgresql.new_database()))

    with closing((on_sqlite := Bench(tmp_path)).ledger):
        on_sqlite.receive([tiny.dose_screen(uid)])
    assert move().exit_code == 0
    (on_sqlite.config.data_dir / "ledger.moved.sqlite").rename(on_sqlite.ledger.path)
    assert "delete ledger.id, and run it again with an empty database" in move().stderr
    (on_sqlite.config.data_dir / "ledger.id").unlink()
    assert "with 1 study." in move().stdout


def test_check_says_what_serve_would_find_and_creates_nothing(postgresql, tmp_path, url):
    def check(ledger, **settings):
        peers = {"peers": {"ct": {"ae_title": "CT", "host": "127.0.0.1"}}, "send_to": []}
        ended = run("check", "--config", write_config(tmp_path, 1, ledger=ledger, **peers, **settings))
        assert PASSWORD not in ended.output
        return ended.exit_code, ended.stdout.splitlines()[-1].partition(" ")[2]

    def says(found, code, words):
        return found[0] == code and words in found[1]

    ascii_only = postgresql.new_database("TEMPLATE template0 ENCODING SQL_ASCII LOCALE_PROVIDER libc")
    assert says(check(url), 0, "will set it up")
    assert says(check(url.replace(PASSWORD, f"{PASSWORD}2")), 1, "password authentication failed")
    assert says(check(ascii_only), 1, "names need UTF8")
    assert says(
        check(url, broker=f"redis://:{PASSWORD}@127.0.0.1:{free_port()}"), 1, "broker does not answer"
    )
    assert not (tmp_path / "data").exists()
    Bench(tmp_path, ledger=url).ledger.close()
    assert says(check(url), 0, "belongs with")
