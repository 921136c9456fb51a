"""`pytest --postgresql` runs the ledger's tests, and no others, with each node's ledger on PostgreSQL."""

from pathlib import Path

import pytest

LEDGER_TESTS = (
    "tests/console/test_upload.py",
    "tests/console/test_worklist.py",
    "tests/delivery/test_commitment.py",
    "tests/delivery/test_worker.py",
    "tests/backfill/",
    "tests/deploy/test_backup.py",
    "tests/faults/test_deletion.py",
    "tests/faults/test_retention.py",
    "tests/faults/test_scheduling.py",
    "tests/identity/test_copies.py",
    "tests/identity/test_patient_changes.py",
    "tests/identity/test_rejection_notes.py",
    "tests/intake/test_after_retention.py",
    "tests/intake/test_arrivals.py",
    "tests/intake/test_group_commit.py",
    "tests/node/test_audit.py",
    "tests/node/test_guarantees.py",
    "tests/node/test_queue.py",
    "tests/notices/",
    "tests/priors/test_any_order.py",
    "tests/web/test_searching.py",
    "tests/web/test_showing_results.py",
)
SQLITE_ONLY_TESTS = (  # they count SQLite's steps, read its file, or rely on its reuse of ids
    "test_a_list_takes_no_more_steps_in_a_larger_ledger",
    "test_an_answer_about_a_deleted_study_is_not_recorded_for_the_next_one",
    "test_no_byte_of_the_patient_is_left_and_a_resend_does_as_the_command_says",
    "test_no_kind_of_search_does_more_work_in_a_ledger_ten_times_the_size",
    "test_the_search_skips_freed_studies_and_reads_no_table_whole",
    "test_the_worklist_takes_the_database_no_more_steps_as_the_ledger_grows",
)

_urls = {}  # by folder
_server = None


def pytest_addoption(parser):
    parser.addoption("--postgresql", action="store_true", help="Run the ledger's tests on PostgreSQL.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("postgresql"):
        if missing := [path for path in LEDGER_TESTS if not (config.rootpath / path).exists()]:
            raise pytest.UsageError(f"LEDGER_TESTS in {__file__} lists files that do not exist: {missing}")
        chosen = [
            i for i in items if i.nodeid.startswith(LEDGER_TESTS) and i.originalname not in SQLITE_ONLY_TESTS
        ]
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = chosen


@pytest.fixture(scope="session")
def postgresql():
    from tests.cluster.servers import Postgresql

    with Postgresql() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def _start_postgresql_if_asked(request):
    global _server
    _server = request.getfixturevalue("postgresql") if request.config.getoption("postgresql") else None


def settings_for(folder):
    """Each folder has a database of its own. A copy of a data directory gets a copy of its ledger."""
    if _server is None or Path(folder, "data", "ledger.sqlite").exists():
        return {}
    if folder not in _urls:
        token = _token_in(folder)
        original = next((url for known, url in _urls.items() if token and _token_in(known) == token), None)
        _urls[folder] = _server.new_ledger(original)
    return {"ledger": _urls[folder]}


def _token_in(folder):
    return path.read_text() if (path := Path(folder, "data", "ledger.id")).exists() else None
