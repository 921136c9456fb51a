import re

import pytest
from typer.testing import CliRunner

from parenchyma.cli import app
from tests.console import situations
from tests.node import tiny
from tests.node.bench import run


def studies(bench, *arguments, answer=None):
    arguments = ["studies", *map(str, arguments), "--config", str(bench.config_file)]
    return CliRunner().invoke(app, arguments, input=answer, catch_exceptions=False)


def test_choose_lists_the_patients_and_deletes_images_only_after_a_yes(bench):
    uid = situations.with_two_patients(bench)
    key = re.search(r"--patient (\d+): Müller, Zoë · ID SECRET-4711", studies(bench, "choose", uid).output)[1]

    refused = studies(bench, "choose", uid, "--patient", key, answer="n")
    assert (refused.exit_code, "deletes 1 other image" in refused.output) == (1, True)
    assert "not one of these choices" in studies(bench, "choose", uid, "--keep", "--yes").output
    assert studies(bench, "choose", uid, "--keep", "--remove").exit_code == 2
    assert bench.report(uid).state == "blocked"

    assert "deleted 1 image." in studies(bench, "choose", uid, "--patient", key, answer="y").output
    assert "Nothing to choose" in studies(bench, "choose", uid).output


def test_choose_deletes_no_image_that_arrived_while_it_asked(bench, monkeypatch):
    uid = situations.with_two_patients(bench)
    late = tiny.dose_screen(uid, **situations.OTHER)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: bench.receive([late]))

    result = studies(bench, "choose", uid, "--patient", bench.report(uid).patients[0].key)

    assert "changed meanwhile" in result.output
    assert [patient.images for patient in bench.report(uid).patients] == [4, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("option", "images"), [("--keep", 18), ("--remove", 0)])
def test_choose_keeps_or_removes_copied_series(bench, option, images):
    uid, other = situations.copied(bench)

    assert f"Series 2 Chest is also in study {other}\n  Other, Otto" in studies(bench, "choose", uid).output
    assert "is blocked" in studies(bench, "send", uid, "--to", "pacs").output
    assert studies(bench, "choose", uid, option, "--yes").exit_code == 0
    assert sum(series.images for series in bench.report(uid).series) == images


@pytest.mark.slow
def test_cancel_and_send_redirect_a_result_and_say_why_they_cannot(make_bench):
    bench = make_bench(peers=situations.PEERS)
    uid = situations.analysed(bench)

    for peer, why in (("typo", "no peer named"), ("scanner", "no port"), ("pacs", "about to get")):
        result = studies(bench, "send", uid, "--to", peer)
        assert (result.exit_code, why in result.output) == (1, True)
    assert "Objects wait for pacs." in studies(bench, "cancel", uid, "--to", "archive").output
    assert studies(bench, "cancel", uid, answer="n").exit_code == 1
    assert bench.due()

    assert studies(bench, "cancel", uid, "--yes").exit_code == 0
    assert studies(bench, "send", uid, "--to", "archive").exit_code == 0
    assert bench.deliver() == []
    assert bench.deliver("archive")
    assert "Nothing to cancel" in studies(bench, "cancel", uid).output


def test_cancel_warns_before_it_cancels_a_withdrawal(bench):
    uid = situations.with_unsent_withdrawal(bench)

    assert "pacs goes on showing a result" in studies(bench, "cancel", uid, answer="n").output


@pytest.mark.parametrize("command", [["release"], ["send", "--to", "pacs"]])
def test_an_upload_is_sent_only_by_name_and_after_its_patient_was_shown(bench, command):
    uid = situations.uploaded(bench)

    assert f"Study {uid} still waits" in studies(bench, "release", "--all", "--yes").output
    shown = studies(bench, *command, uid, answer="n").output
    assert re.search(r"Müller, Zoë · ID SECRET-4711 · Born 1961-02-03.*\nTo +pacs\n", shown)
    assert bench.due() == []

    assert studies(bench, *command, uid, answer="y").exit_code == 0
    assert bench.deliver()


@pytest.mark.slow
def test_a_pause_is_announced_by_backup_and_check_and_ended_by_resume(bench, tmp_path):
    assert "delivery paused" in run("backup", tmp_path / "copy", "--config", bench.config_file).output
    assert "not paused" in studies(bench, "resume").output
    bench.site.data.pause_marker.touch()
    situations.analysed(bench)

    assert "Delivery is paused" in run("check", "--no-echo", "--config", bench.config_file).output
    assert re.search("1 study will be sent.*\n.*corrected since", studies(bench, "resume", answer="n").output)
    assert bench.deliver() == []

    assert studies(bench, "resume", "--yes").exit_code == 0
    assert bench.deliver()
