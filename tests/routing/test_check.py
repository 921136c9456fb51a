"""`parenchyma check`, against real peers."""

import re
import socket

import pytest
from pydicom.uid import KeyObjectSelectionDocumentStorage, SegmentationStorage

from analyzers.models.store import STARTERS, read_card
from analyzers.models.tasks import TASKS
from analyzers.protocol import installed_analyzers
from node.config import Config
from parenchyma.cli import config_summary
from tests.node import tiny
from tests.node.bench import run
from tests.peers import LOOPBACK, Receiver, write_config

RULES = [
    {"name": "ward", "match": {"calling_ae_title": "WARD"}, "delivery": "hold"},
    {"name": "thin", "match": {"SliceThickness": {"max": 2}}, "exclude": {"ConvolutionKernel": "B7*"}},
]


def check(config_file, *arguments):
    done = run("check", "--config", config_file, *arguments)
    return done.exit_code, " ".join(done.output.split())


@pytest.fixture
def files(tmp_path):
    def write(*images):
        (folder := tmp_path / "files").mkdir()
        for image in images:
            (folder / image.SOPInstanceUID).write_bytes(tiny.as_bytes(image))
        (folder / "notes.txt").write_text("hello")
        return folder

    return write


@pytest.mark.parametrize(
    ("refused", "objects", "exit_code", "sentence"),
    [
        (None, ["sr", "seg"], 0, "accepts Segmentation Storage"),
        (SegmentationStorage, ["sr", "seg"], 1, "REFUSES Segmentation Storage"),
        (SegmentationStorage, ["sr"], 0, "Results go to pacs (sr only)"),
        (KeyObjectSelectionDocumentStorage, ["sr"], 0, "which only `studies retract` needs"),
    ],
)
def test_check_lists_which_results_a_peer_accepts(tmp_path, refused, objects, exit_code, sentence):
    with Receiver(refuse=[refused]) as pacs:
        peers = {
            "pacs": {"ae_title": "PACS", "host": LOOPBACK, "port": pacs.port, "objects": objects},
            "scanner": {"ae_title": "CT1", "host": LOOPBACK},
        }
        code, output = check(write_config(tmp_path, 1, peers=peers))
    assert (code, pacs.received) == (exit_code, [])
    assert sentence in output
    assert not (tmp_path / "data").exists()


def test_a_peer_that_is_down_and_a_wrong_config_have_their_own_exit_codes(tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind((LOOPBACK, 0))  # and never listens
        config_file = write_config(tmp_path, closed_port.getsockname()[1])
        code, output = check(config_file)
    assert (code, output.endswith("Not ready: pacs.")) == (1, True)
    assert check(config_file, "--no-echo")[0] == 0
    assert check(write_config(tmp_path, 1, wokers=2))[0] == 2


def test_check_shows_which_rule_selects_each_series_and_why(tmp_path, files):
    folder = files(
        *tiny.make_series("1.2", 2, slices=2),
        *tiny.make_series("1.2", 3, slices=2, SliceThickness=5),
        *tiny.make_series("1.2", 10, slices=2, ConvolutionKernel="B70f", SeriesDescription="Bone"),
        tiny.dose_screen("1.2", Modality="CT"),
    )
    config_file = write_config(tmp_path, 1, rules=RULES)
    code, output = check(config_file, folder, "--no-echo")

    ward = 'Rule "ward" does not match it: calling_ae_title is "PACS".'
    assert code == 0
    assert output.partition("Study 1.2 ")[2] == (
        f'Series 2 "Chest" (CT, 2 images) {ward} Rule "thin" selects it. '
        f'Series 3 "Chest" (CT, 2 images) {ward} Rule "thin" does not match it: SliceThickness is "5.0". '
        "The analyzers may still use it, with the rest of the study. "
        f'Series 10 "Bone" (CT, 2 images) {ward} Rule "thin" excludes it: ConvolutionKernel is "B70f". '
        'It is never measured. Series 99 "Dose" (CT, 1 image) No analyzer accepts images of this kind. '
        'The study goes to copd_prm, lung_density, lung_volumes, under rule "thin". Results go to pacs. '
        'File "notes.txt" is not DICOM.'
    )
    assert (
        'rule "ward". Results are held for pacs.'
        in check(config_file, folder, "--no-echo", "--sender", "WARD")[1]
    )


@pytest.mark.parametrize(("sender", "is_unknown"), [("PACS", False), ("ann", False), ("CT1", True)])
def test_check_warns_of_a_sender_that_would_be_rejected(tmp_path, files, sender, is_unknown):
    config_file = write_config(tmp_path, 1, web={"tokens": {"ann": "a" * 48}})
    _, output = check(config_file, files(*tiny.make_series("1.2", slices=2)), "--no-echo", "--sender", sender)
    assert f"as if sent by {sender}" in output
    assert ("would reject these files" in output) == is_unknown


def test_files_that_no_analyzer_would_get_exit_3(tmp_path, files):
    folder = files(*tiny.make_series("1.2", slices=2, SliceThickness=5))
    assert check(write_config(tmp_path, 1, rules=RULES), folder, "--no-echo")[0] == 3
    assert check(write_config(tmp_path, 1), folder, "--no-echo")[0] == 0


def test_the_results_are_summarized_rule_by_rule(tmp_path):
    rules = [
        {"name": "opted out", "match": {"PatientID": "SECRET-4711"}, "analyzers": []},
        {"name": "x-ray", "analyzers": ["cf_ild"], "research_scores": True, "hold_older_than_days": 7},
        {"name": "single", "match": {"Modality": "CT"}, "analyzers": ["lung_density"], "send_to": []},
        {"name": "rest", "notify_declined": True},
        {"name": "late", "match": {"Modality": "CT"}},
    ]
    output = check(write_config(tmp_path, 1, rules=rules), "--no-echo")[1]
    stop, x_ray, single, rest, late = re.split(r'Rule "', output)[1:]

    assert "No results" in stop
    assert "SECRET" not in output
    assert re.search("radiograph: CF-ILD score.* over 7 days old", x_ray)
    assert "Measurements" not in x_ray
    assert re.search(
        "by lung_density. The rule leaves out lung_volumes, .* Results stay in the data directory", single
    )
    assert re.search("copd_prm.* Held back: COPD score.* declined gets a page", rest)
    assert 'never reached: rule "rest"' in late


@pytest.mark.parametrize(
    ("analyzer", "tasks"),
    [
        ("copd_prm", {"copd", "copd_ct", "emphysema_ct"}),
        ("lung_density", {"copd_ct", "emphysema_ct"}),
        ("lung_volumes", set()),
        ("cf_ild", {"cf_ild"}),
    ],
)
def test_the_summary_lists_only_the_scores_that_a_rules_analyzers_compute(monkeypatch, analyzer, tasks):
    card = read_card(STARTERS / "copd")
    cards = {task: card.model_copy(update={"task": task, "name": f"for-{task}"}) for task in TASKS}
    monkeypatch.setattr(config_summary, "chosen_models", lambda config: cards)
    monkeypatch.setattr(config_summary, "read_card", lambda card: card)
    config = Config(rules=[{"name": "a", "analyzers": [analyzer]}])
    summary = " ".join(config_summary.summarize_config(config, installed_analyzers()))
    assert set(re.findall(r"model for-(\w+)", summary)) == tasks
