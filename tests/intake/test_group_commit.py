"""Senders share a commit, and none is acknowledged or refused because of another."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event, select
from sqlalchemy.exc import OperationalError

from node.errors import NoSpaceError
from node.ledger.tables import InstanceRow
from tests.node.tiny import as_bytes, make_series
from tests.peers import wait_for

SENDERS = 6


@pytest.fixture
def images(bench, uid):
    first, *others = make_series(uid, slices=1 + SENDERS)
    bench.receive([first])
    return others


def recorded(bench):
    with bench.ledger.read() as ledger:
        return ledger.execute(select(InstanceRow.sop_instance_uid, InstanceRow.path)).all()


def send_together(bench, images, refused_early=0):
    """The first image commits alone, and the others wait for it. Return whether each was acknowledged."""

    def send(image):
        try:
            bench.intake.receive([as_bytes(image)], "PACS")
        except NoSpaceError:
            return False
        assert image.SOPInstanceUID in dict(recorded(bench))
        return True

    group = bench.intake._group_commit
    with ThreadPoolExecutor(len(images)) as pool, bench.ledger._write_lock:
        answers = [pool.submit(send, images[0])]
        wait_for(lambda: group._is_committing)
        answers += [pool.submit(send, image) for image in images[1:]]
        wait_for(lambda: len(group._waiting) == len(images) - 1 - refused_early)
    answers = [answer.result() for answer in answers]
    assert sorted(bench.config.data_dir / path for _, path in recorded(bench)) == bench.stored_files()
    assert list(bench.site.data.scratch.iterdir()) == []
    return answers


def on_commit(bench, monkeypatch, replacement):
    """Call `replacement(number, commit)` in place of each commit, counting from 1. Return the commits."""
    dialect, commits = bench.ledger.database.writer.dialect, []
    real = dialect.do_commit

    def do_commit(connection):
        commits.append(connection)
        replacement(len(commits), lambda: real(connection))

    monkeypatch.setattr(dialect, "do_commit", do_commit)
    return commits


def disk_error():
    return OperationalError("COMMIT", None, Exception("disk I/O error"))


def test_senders_that_wait_share_the_next_commit(bench, images, monkeypatch):
    commits = on_commit(bench, monkeypatch, lambda number, commit: commit())
    assert all(send_together(bench, images))
    assert (len(commits), len(recorded(bench))) == (2, 1 + SENDERS)
    with bench.ledger.read() as ledger:
        assert ledger.find_study(images[0].StudyInstanceUID).revision == 1 + SENDERS


def test_an_image_that_two_senders_bring_at_once_is_stored_once(bench, images):
    assert all(send_together(bench, [images[0], images[1], images[1], images[2]]))
    assert len(recorded(bench)) == 4


@pytest.mark.parametrize("reached_the_disk", [False, True])
def test_after_a_failed_commit_each_image_is_recorded_once(bench, images, monkeypatch, reached_the_disk):
    def fail_the_shared_one(number, commit):
        if number != 2 or reached_the_disk:
            commit()
        if number == 2:
            raise disk_error()

    on_commit(bench, monkeypatch, fail_the_shared_one)
    assert all(send_together(bench, images))
    assert len(recorded(bench)) == 1 + SENDERS


def test_no_image_is_acknowledged_while_commits_fail(bench, images, monkeypatch):
    def fail_after_the_first(number, commit):
        if number > 1:
            raise disk_error()
        commit()

    on_commit(bench, monkeypatch, fail_after_the_first)
    assert send_together(bench, images) == [True] + [False] * (SENDERS - 1)
    monkeypatch.undo()
    assert all(send_together(bench, images))


def test_a_row_that_the_ledger_refuses_fails_only_its_own_image(bench, images):
    @event.listens_for(bench.ledger.database.writer, "before_cursor_execute")
    def refuse(connection, cursor, statement, values, *_):
        if statement.startswith("INSERT INTO instances") and images[2].SOPInstanceUID in str(values):
            raise disk_error()

    assert send_together(bench, images) == [image is not images[2] for image in images]


def test_a_file_that_cannot_be_synced_fails_only_its_own_image(bench, images, monkeypatch):
    images[2].PixelData, real_fsync = bytes(2**20), os.fsync

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 2**20:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    assert send_together(bench, images, refused_early=1) == [image is not images[2] for image in images]
