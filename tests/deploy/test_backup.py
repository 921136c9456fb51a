"""`parenchyma backup`: the copy is a consistent snapshot, even while the node changes the data."""

import errno
import shutil
import stat

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from node import backup, retention
from node.ledger import admin_actions
from tests.node import tiny
from tests.node.bench import Bench, run


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "restored").mkdir()
    return tmp_path / "restored" / "data"


def back_up(bench, folder):
    return run("backup", folder, "--config", bench.config_file)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.dcm")}


def test_a_restored_node_once_resumed_sends_pending_results_and_analyses_queued_studies(bench, copy):
    analysed, waiting = generate_uid(), generate_uid()
    bench.analyse(tiny.make_pair(analysed))
    bench.receive(tiny.make_pair(waiting))
    assert back_up(bench, copy).exit_code == 0
    assert files(copy) == files(bench.config.data_dir)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (copy, *copy.rglob("*"))} == {0o700, 0o600}
    restored = Bench(copy.parent)
    restored.now = bench.now
    assert (restored.deliver(), restored.report(analysed).state) == ([], "stalled")
    assert restored.do(admin_actions.resume_delivery, restored.site.data, "admin")
    assert restored.deliver() == bench.deliver() != []
    restored.analyse()
    assert restored.versions(waiting) == [("tiny_pair", 1, "current")]
    assert "copied" in run("studies", "audit", "--config", bench.config_file).stdout


def test_a_study_that_is_deleted_or_corrected_during_the_copy_leaves_it_consistent(bench, copy, monkeypatch):
    deleted, corrected = (tiny.make_series(generate_uid(), slices=3) for _ in range(2))
    bench.receive(deleted + corrected)
    copy_file = backup._copy_file

    def copy_one_and_change_all(*arguments):
        monkeypatch.setattr(backup, "_copy_file", copy_file)
        was_copied = copy_file(*arguments)
        retention.delete_study(bench.site, deleted[0].StudyInstanceUID, "admin", force=True)
        bench.receive(tiny.changed(corrected, PatientID="RIGHT"))
        return was_copied

    monkeypatch.setattr(backup, "_copy_file", copy_one_and_change_all)
    assert back_up(bench, copy).exit_code == 0
    assert [dcmread(copy / name).PatientID for name in files(copy)] == ["RIGHT"] * 3
    assert deleted[0].SOPInstanceUID.encode() not in (copy / "ledger.sqlite").read_bytes()


def test_files_deleted_by_retention_are_not_reported_as_lost(bench, copy):
    bench.analyse(tiny.make_pair(study_uid := generate_uid()))
    bench.deliver()
    assert retention.purge(bench.site, study_uid)
    assert (back_up(bench, copy).exit_code, files(copy)) == (0, {})


def test_a_file_that_the_node_has_lost_is_named_and_the_rest_is_kept(bench, copy):
    bench.receive(tiny.make_series(generate_uid(), slices=3))
    (lost := bench.stored_files()[1]).unlink()
    ended = back_up(bench, copy)
    assert (ended.exit_code, len(files(copy))) == (1, 2)
    assert lost.name in ended.stderr
    assert (copy / "ledger.sqlite").exists()


def test_a_folder_that_exists_is_never_written_to(bench):
    ended = back_up(bench, bench.config.data_dir)
    assert (ended.exit_code, "Name a new folder" in ended.stderr) == (1, True)
    bench.ledger.check_schema()


def test_a_full_disk_leaves_nothing_that_looks_like_a_backup(bench, copy, monkeypatch):
    def fill_the_disk(*files):
        raise OSError(errno.ENOSPC, "No space left on device")

    bench.receive(tiny.make_series(generate_uid(), slices=1))
    monkeypatch.setattr(shutil, "copyfileobj", fill_the_disk)
    ended = back_up(bench, copy)
    assert (ended.exit_code, "No space left" in ended.stderr, copy.exists()) == (1, True, False)
