"""The phantom through real nodes, with the installed analyzers and their starter models."""

import re
from contextlib import contextmanager

import pytest
from PIL import Image
from pydicom.uid import generate_uid

from analyzers.phantom.files import write_radiograph, write_study
from parenchyma.demo import run_demo
from tests.node.bench import run
from tests.peers import LOOPBACK, Orthanc, Serve, wait_for
from tests.validators import validation_errors

pytestmark = pytest.mark.slow

MEASUREMENTS = {
    "PRM SEG",
    "Lungs SEG",
    "Lobes SEG",
    *(f"Parametric response map {s}" for s in ("report", "overlay", "SR")),
}
COPD = {"Research: COPD score Grad-CAM", "Research: COPD score SR"}
CF_ILD = {"Research: CF-ILD score Grad-CAM", "Research: CF-ILD score SR"}


@pytest.fixture(autouse=True)
def starters_only(tmp_path, monkeypatch):
    monkeypatch.setenv("PARENCHYMA_MODELS", str(tmp_path / "models"))


@pytest.fixture
def orthanc(tmp_path):
    with Orthanc(tmp_path / "orthanc") as running:
        yield running


@pytest.fixture
def studies(orthanc, phantom, tmp_path):
    """The UIDs of the phantom's radiograph and of its pair, both in Orthanc."""
    radiograph, pair = generate_uid(), generate_uid()
    orthanc.upload([write_radiograph(phantom, tmp_path / "scans", StudyInstanceUID=radiograph)])
    orthanc.upload(write_study(phantom, tmp_path / "scans", StudyInstanceUID=pair))
    return radiograph, pair


def edit(config_file, old, new):
    assert old in config_file.read_text()
    config_file.write_text(config_file.read_text().replace(old, new))


def initialised(folder, orthanc, *options):
    config_file = folder / "parenchyma.yaml"
    run(
        "init",
        "--pacs",
        f"{orthanc.ae_title}@{LOOPBACK}:{orthanc.dicom_port}",
        *options,
        "--config",
        config_file,
    )
    edit(config_file, "port: 11112", "port: 0")
    edit(config_file, "quiet_seconds: 30", "quiet_seconds: 2")
    return config_file


@contextmanager
def serving(config_file, orthanc, studies=()):
    """Yield a node once it has finished with the studies that Orthanc sends it."""
    with Serve(config_file) as node:
        orthanc.add_node(node.port)
        for uid in studies:
            orthanc.forward(uid)
        wait_until_idle(node)
        yield node


def wait_until_idle(node):
    def is_idle():
        listed = run("studies", "list", "--config", node.config_file).output
        return not re.search("settling|queued|analysing|sending", listed)

    wait_for(is_idle, 600, pause_seconds=1)


def gained(orthanc, uid):
    ours = [series for series in orthanc.series(uid) if series.get("Manufacturer") == "Parenchyma"]
    return {series["SeriesDescription"]: series["Instances"] for series in ours}


def test_after_init_with_research_both_studies_gain_a_valid_score_and_grad_cam(tmp_path, orthanc, studies):
    with serving(initialised(tmp_path, orthanc, "--research"), orthanc, studies) as node:
        assert "held back" not in (node.studies("list") + node.log).lower()

    radiograph, pair = (gained(orthanc, uid) for uid in studies)
    assert (set(radiograph), set(pair)) == (CF_ILD, MEASUREMENTS | COPD)
    for series, descriptions in ((radiograph, CF_ILD), (pair, COPD)):
        paths = [tmp_path / instance for description in descriptions for instance in series[description]]
        for path in paths:
            path.write_bytes(orthanc.call("GET", f"/instances/{path.name}/file"))
        assert validation_errors(paths) == []


def test_without_it_only_measurements_arrive_and_the_ledger_says_how_to_send_scores(
    tmp_path, orthanc, studies
):
    config_file, (radiograph, pair) = initialised(tmp_path, orthanc), studies
    with serving(config_file, orthanc, studies) as node:
        listed = node.studies("list")
    assert (set(gained(orthanc, radiograph)), set(gained(orthanc, pair))) == (set(), MEASUREMENTS)
    assert re.search(f"done .*{pair} .*held back.*release --research", listed)
    (advised,) = re.findall(rf"done .*{radiograph} .*research_scores to true or (\[.+?\])", listed)

    edit(config_file, "research_scores: false", f"research_scores: {advised}")
    with serving(config_file, orthanc) as node:
        node.studies("release", "--research", radiograph)
        assert run("studies", "release", "--research", pair, "--config", config_file).exit_code == 1
        wait_until_idle(node)
    assert (set(gained(orthanc, radiograph)), set(gained(orthanc, pair))) == (CF_ILD, MEASUREMENTS)


def test_the_demo_shows_both_jobs_as_research_and_saves_each_page(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert run_demo(tmp_path, (2.5, 2.0, 2.0))

    said = capsys.readouterr().out
    assert re.search(
        r"fSAD .*COPD score \d\.\d\d .*research only.*CF-ILD score \d\.\d\d .*research only", said, re.DOTALL
    )
    assert re.search(r"Right middle lobe .* \d\.\d\d L \(\d\.\d\d\)", said)
    pages = {path.name: Image.open(path).tobytes() for path in tmp_path.glob("*.png")}
    assert set(pages) == {"report.png", "copd-grad-cam.png", "cf_ild-grad-cam.png"}
    assert len(set(pages.values())) == 3
    assert all(name in said for name in pages)
