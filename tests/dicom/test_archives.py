"""A ZIP archive reads as its unpacked folder would, and leaves nothing behind."""

import gc
import json
import signal
import struct
import tempfile
import zipfile

import pytest
from typer.testing import CliRunner

from analyzers.dicom import paths
from analyzers.dicom.stacks import read_volume
from analyzers.dicom.studies import find_studies, search_paths
from parenchyma.cli import app
from tests.chests import results_in
from tests.dicom.resave import save
from tests.dicom.scans import (
    assert_has_the_phantoms_figures,
    assert_is_the_clean_scan,
    series,
    stack_in,
    volume_in,
)

FLAGS, UNPACKED_SIZE = 8, 24  # offsets in an entry of the central directory


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def members(tmp_path):
    return {f"DICOM/{path.name}": path.read_bytes() for path in save(series(), tmp_path / "loose")}


@pytest.fixture
def pack(tmp_path):
    def pack(members, name="export.zip", method=zipfile.ZIP_DEFLATED):
        (tmp_path / "in").mkdir(exist_ok=True)
        with zipfile.ZipFile(tmp_path / "in" / name, "w", method, compresslevel=1) as archive:
            for member, contents in members.items():
                archive.writestr(member, contents)
        return tmp_path / "in" / name

    return pack


def patch_last_entry(path, offset, layout, value):
    stored = bytearray(path.read_bytes())
    struct.pack_into(layout, stored, stored.rindex(b"PK\x01\x02") + offset, value)
    path.write_bytes(stored)
    return path


def why_refused(path):
    found = search_paths([path])
    assert (found.studies, list(found.unreadable)) == ([], [path])
    return found.unreadable[path]


def run_analyze(path, out):
    return CliRunner().invoke(app, ["analyze", str(path), "--out", str(out)])


def test_an_exported_study_gives_the_true_figures(phantom, phantom_folder, pack):
    files = (phantom_folder / "inspiration").iterdir()
    path = pack({f"DICOM/{file.name}": file.read_bytes() for file in files})
    assert_has_the_phantoms_figures(results_in(path), phantom)


def test_archives_in_a_folder_are_read_and_office_files_are_not(members, pack):
    names = list(members)
    pack({name: members[name] for name in names[:4]}, "first.ZIP")
    pack({name: members[name] for name in names[4:]} | {"__MACOSX/._IM0000.dcm": "", "DICOMDIR": ""})
    sheet = pack({"xl/workbook.xml": "<workbook/>"}, "patients.xlsx")
    assert_is_the_clean_scan(volume_in(sheet.parent))
    assert search_paths([sheet.parent]).unreadable == {sheet: 'File "patients.xlsx" is not DICOM.'}


def test_a_members_name_is_never_used_as_a_path(members, pack, tmp_path, temporary):
    folders = ["../..", str(tmp_path / "absolute"), "..\\..", "x" * 300, "./a"] * 2
    path = pack(
        {
            f"{folder}/{n}": data
            for n, (folder, data) in enumerate(zip(folders, members.values(), strict=True))
        }
    )
    stack = stack_in(path)
    assert_is_the_clean_scan(read_volume(stack))
    assert all(frame.path.resolve().is_relative_to(temporary) for frame in stack.source.frames)
    assert {each.name for each in tmp_path.iterdir()} == {"in", "loose", "temporary"}


def test_unpacked_files_are_kept_until_nothing_refers_to_them(members, pack, temporary):
    frame = stack_in(pack(members)).source.frames[0]
    gc.collect()
    assert frame.path.read_bytes() == members["DICOM/IM0000.dcm"]
    assert [folder.stat().st_mode & 0o777 for folder in temporary.iterdir()] == [0o700]
    del frame
    gc.collect()
    assert list(temporary.iterdir()) == []


def test_an_interrupted_search_leaves_nothing_behind(members, pack, temporary):
    def interrupt(path):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        find_studies([pack(members)], interrupt)
    assert list(temporary.iterdir()) == []


def test_messages_name_the_archive_and_its_member(members, pack):
    members["DICOM/IM0003.dcm"] = members["DICOM/IM0003.dcm"][:-100]
    path = pack(members | {"more/inner.zip": "PK", "ct.nii.gz": "scan"})
    assert stack_in(path).defect == 'File "IM0003.dcm" in "export.zip" is cut short or damaged.'
    unreadable = search_paths([path]).unreadable
    assert "is an archive inside an archive. Unpack" in unreadable[path / "more/inner.zip"]
    assert "NIfTI scan, unpack it and give the path" in unreadable[path / "ct.nii.gz"]


@pytest.mark.parametrize(
    ("offset", "layout", "value", "words"),
    [
        (FLAGS, "<H", 1, "is encrypted"),
        (UNPACKED_SIZE, "<L", 2**31, "past the limit of 100 times its own size"),
        (UNPACKED_SIZE, "<L", 100, 'is damaged: "IM0009.dcm" cannot be unpacked'),
    ],
)
def test_an_archive_with_one_bad_entry_is_refused_whole(
    members, pack, temporary, offset, layout, value, words
):
    assert words in why_refused(patch_last_entry(pack(members), offset, layout, value))
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_ENTRIES", 9, "has 10 entries, past the limit of 9"),
        ("MAX_UNPACKED_BYTES", 1000, "GiB, past the limit of"),
        ("_SPARE_DISK_BYTES", 2**60, "set TMPDIR"),
    ],
)
def test_an_archive_past_a_limit_is_refused(members, pack, monkeypatch, limit, value, words):
    monkeypatch.setattr(paths, limit, value)
    assert words in why_refused(pack(members))


def test_a_truncated_archive_and_an_unsupported_compression_each_get_their_reason(members, pack):
    path = pack(members, method=zipfile.ZIP_BZIP2)
    assert "a method other than Deflate" in why_refused(path)
    path.write_bytes(path.read_bytes()[:-300])
    assert why_refused(path) == 'Archive "export.zip" is cut short, damaged, or not a ZIP file.'


def test_the_command_resumes_from_an_archive_and_cleans_up(members, pack, tmp_path, temporary):
    path, out = pack(members | {"notes.txt": "text"}), tmp_path / "out"
    assert "Kept from" not in run_analyze(path, out).output
    assert "Kept from an earlier run: 1 of 1" in run_analyze(path, out).output
    assert list(json.loads((out / "result.json").read_text())["unreadable_files"]) == [f"{path}/notes.txt"]
    assert "Kept from" not in run_analyze(pack(members), out).output
    assert not list(temporary.glob("parenchyma-*"))


@pytest.mark.parametrize(
    ("stop", "exit_code"), [(lambda: 1 / 0, 1), (lambda: signal.raise_signal(signal.SIGTERM), 143)]
)
def test_a_command_that_is_stopped_cleans_up(
    members, pack, tmp_path, temporary, monkeypatch, stop, exit_code
):
    monkeypatch.setattr("parenchyma.api.Cohort.run", lambda *_: stop())
    stopped = run_analyze(pack(members), tmp_path / "out")
    assert (stopped.exit_code, list(temporary.glob("parenchyma-*"))) == (exit_code, [])
