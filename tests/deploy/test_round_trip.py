"""The installed product, used from outside. `.ci/lowest-versions` runs this on the oldest dependencies."""

import json
import subprocess
from io import BytesIO

import httpx
import pytest
import typer.main
from pydicom import dcmread
from typer.testing import CliRunner

from analyzers.phantom.files import write_radiograph
from parenchyma.cli import app
from tests.cluster.servers import Redis, Worker
from tests.peers import PARENCHYMA, Receiver, Serve, send, wait_for, write_config

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-the-round-trip"
TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def radiograph(phantom, tmp_path_factory):
    return write_radiograph(phantom, tmp_path_factory.mktemp("radiograph"))


def run(*arguments):
    ended = subprocess.run([PARENCHYMA, *arguments], capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def command_names(command, parents=()):
    yield parents
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_names(subcommand, (*parents, name))


def wait_until_done(node, pacs, study_count):
    """Watch the PACS first, because each `studies list` starts a process."""
    wait_for(lambda: len({each.StudyInstanceUID for each in pacs.stored}) == study_count, TIMEOUT_SECONDS)
    wait_for(lambda: node.studies("list").split().count("done") == study_count, TIMEOUT_SECONDS, 2)
    assert "Traceback" not in node.log


def modalities_received(pacs, image_path):
    study_uid = dcmread(image_path).StudyInstanceUID
    return {each.Modality for each in pacs.stored if each.StudyInstanceUID == study_uid}


def test_every_command_shows_its_help_and_a_missing_option_is_named():
    for names in command_names(typer.main.get_command(app)):
        ended = CliRunner().invoke(app, [*names, "--help"], catch_exceptions=False)
        assert (ended.exit_code, "Usage" in ended.output) == (0, True)
    ended = CliRunner().invoke(app, ["init"], catch_exceptions=False)
    assert (ended.exit_code, "Missing option" in ended.output) == (2, True)


def test_analyze_writes_measurements_objects_and_maps(phantom_folder, tmp_path):
    run("analyze", phantom_folder, "--maps", "--out", tmp_path)
    (result,) = json.loads((tmp_path / "result.json").read_text())["results"]
    assert (result["analyzer"], result["status"]) == ("copd_prm", "done")
    assert result["measurements"]["whole_lung"]["fsad_pct"] > 0
    assert {dcmread(tmp_path / name).Modality for name in result["objects"]} > {"SR", "SEG"}
    assert (tmp_path / result["maps"]["displacement"]).is_file()


def test_studies_sent_by_c_store_and_stow_come_back_and_show_on_the_web(phantom_folder, radiograph, tmp_path):
    slices = sorted(phantom_folder.rglob("*.dcm"))
    web = {"port": 0, "tokens": {"admin": TOKEN}}
    with Receiver() as pacs:
        config_file = write_config(tmp_path, pacs.port, web=web, research_scores=True, quiet_seconds=2)
        assert "accepts Segmentation Storage" in run("check", "--config", config_file)
        with Serve(config_file) as node:
            url = node.wait_for_log(r"Web: (\S+)\n")[1]
            with httpx.Client(base_url=url, auth=("admin", TOKEN), trust_env=False, timeout=60) as http:
                assert set(send(node.port, slices)) == {0}
                stow(http, radiograph)
                wait_until_done(node, pacs, 2)
                assert_report_is_served(http, next(each for each in pacs.stored if each.Modality == "SR"))
                assert 'parenchyma_studies{state="done"} 2' in http.get("/metrics").text
            assert_console_shows(url, dcmread(slices[0]))
    assert modalities_received(pacs, slices[0]) > {"SR", "SEG"}
    assert modalities_received(pacs, radiograph) > {"SR"}


def stow(http, path):
    body = b"--part\r\nContent-Type: application/dicom\r\n\r\n" + path.read_bytes() + b"\r\n--part--\r\n"
    headers = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=part'}
    assert http.post("/dicom-web/studies", content=body, headers=headers).status_code == 200


def assert_report_is_served(http, report):
    series = f"/dicom-web/studies/{report.StudyInstanceUID}/series/{report.SeriesInstanceUID}"
    assert report.SOPInstanceUID in http.get(f"{series}/instances").text
    served = http.get(f"{series}/instances/{report.SOPInstanceUID}", headers={"Accept": "application/dicom"})
    assert dcmread(BytesIO(served.content)).ContentSequence == report.ContentSequence


def assert_console_shows(url, image):
    options = {"headers": {"Origin": url}, "follow_redirects": True, "trust_env": False, "timeout": 60}
    with httpx.Client(base_url=url, **options) as browser:
        assert browser.post("/sign-in", data={"name": "x" * 10_000}).status_code == 400
        worklist = browser.post("/sign-in", data={"name": "admin", "token": TOKEN})
        assert image.PatientID in worklist.text
        assert "fSAD" in browser.get(f"/studies/{image.StudyInstanceUID}").text


def test_a_cluster_worker_analyses_a_study_with_the_ledger_on_postgresql(postgresql, radiograph, tmp_path):
    with Redis() as redis, Receiver() as pacs:
        cluster = {"ledger": postgresql.new_database(), "broker": redis.url, "workers": 0}
        config_file = write_config(tmp_path, pacs.port, research_scores=True, **cluster)
        assert "The broker answers." in run("check", "--config", config_file)
        with Serve(config_file) as node, Worker(config_file, {}):
            assert send(node.port, [radiograph]) == [0]
            wait_until_done(node, pacs, 1)
    assert modalities_received(pacs, radiograph) > {"SR"}
