"""A data directory and a model folder that release 0.1.0 wrote work unchanged after an upgrade."""

import json
import shutil
import time
from contextlib import closing

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian

from analyzers.protocol import installed_analyzers
from node.ledger.database import Ledger
from node.service import Node
from tests.node import tiny
from tests.node.bench import run
from tests.notices.harness import (
    DECLINED,
    REJECTION,
    WITHDRAWAL,
    ScriptedPair,
    ScriptedSingle,
    descriptions,
    rejected_by,
)
from tests.peers import Receiver, send
from tests.released.release import ARCHIVE, ReleasedSite, parse_export, signed_in

pytestmark = pytest.mark.slow

ANALYZERS = (ScriptedPair(), ScriptedSingle())
STATES = {
    "done": "sent score-held-back replaced notice-cancelled freed phantom-pair phantom-single phantom-film",
    "held": "held notice-held back-fill",
    "declined": "declined notice-sent",
    "failed": "failed withdrawn-failed",
    "withdrawn": "withdrawn limit-reached",
    "retracted": "retracted",
    "ignored": "ignored",
    "blocked": "blocked",
    "parked": "parked",
    "sending": "withdrawal-owed rejection-owed notice-owed result-owed",
    "flagged": "withdrawal-due",
    "queued": "queued",
}
# The studies that were unfinished: the state that each should end in, and the notices that it should send.
UNFINISHED = {
    "withdrawal-owed": ("withdrawn", [WITHDRAWAL]),
    "withdrawal-due": ("withdrawn", [WITHDRAWAL]),
    "rejection-owed": ("retracted", [REJECTION, WITHDRAWAL]),
    "notice-owed": ("declined", [DECLINED]),
    "result-owed": ("done", []),
    "queued": ("done", []),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The unpacked archive. It holds times as the release printed them in UTC."""
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield folder
    time.tzset()
    shutil.rmtree(folder)


class UpgradedSite(ReleasedSite):
    """Its node runs. Tests may change a study, so what the upgrade alone led to is recorded first."""

    def record_before_any_work(self):
        with closing(Ledger(self.config.data_dir, url=self.config.ledger)) as ledger:
            ledger.upgrade()  # the first thing that `serve` does
        self.shown_at_first = {name: self.shown(name) for name in self.uids}
        self.audit_at_first = self.studies("audit", "--json")
        self.listed_at_first = {
            state: self.studies("list", "--limit", 99, "--state", state) for state in STATES
        }

    def record_once_idle(self, node, pacs):
        self.node, self.pacs = node, pacs
        self.sent_once_idle = {name: self.sent_by(lambda: None, name, since=0) for name in self.uids}
        self.shown_once_idle = {name: self.shown(name) for name in self.uids}
        with signed_in(node.web_port) as browser:
            self.export_once_idle = browser.post("/export", data={"state": ""}).content.decode("utf-8-sig")

    def sent_by(self, action, name, since=None):
        """Return the objects of a study that the PACS receives as a result of `action()`."""
        since = len(self.pacs.received) if since is None else since
        action()
        self.node.wait(self.uids[name], 300)
        return [each for each in self.pacs.received[since:] if each.StudyInstanceUID == self.uids[name]]

    def sent_by_command(self, command, name, *options):
        return self.sent_by(lambda: self.studies(command, name, *options), name)

    def sent_for_images(self, name, images):
        def send_and_analyse():
            assert set(send(self.node.port, images)) == {0}
            self.node.settle(self.uids[name])

        return self.sent_by(send_and_analyse, name)

    def stored_objects(self, name):
        """Return the objects that the release made for a study's latest result, by UID."""
        folder = self.shown_by_release(name)["results"][-1]["files"][0].removeprefix("/data/")
        objects = map(dcmread, (self.config.data_dir / folder).iterdir())
        return {each.SOPInstanceUID: each for each in objects}


def run_upgraded(release, folder, analyzers, postgresql=None):
    with Receiver(syntaxes=[ExplicitVRLittleEndian]) as pacs:
        site = UpgradedSite(release, folder, pacs.port, analyzers, postgresql)
        site.record_before_any_work()
        with Node(site.config, analyzers) as node:
            site.record_once_idle(node, pacs)
            yield site
    shutil.rmtree(site.config.data_dir)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def site(request, release, tmp_path_factory):
    """Shared by the tests, so no two of them may change the same study."""
    server = request.getfixturevalue("postgresql") if request.param == "postgresql" else None
    yield from run_upgraded(release, tmp_path_factory.mktemp(request.param), ANALYZERS, server)


@pytest.fixture(scope="module")
def site_with_built_in_analyzers(release, tmp_path_factory):
    yield from run_upgraded(release, tmp_path_factory.mktemp("built-in"), installed_analyzers())


def by_uid(objects):
    return {each.SOPInstanceUID: each for each in objects}


def test_each_study_keeps_its_state_series_results_notices_and_timeline(site):
    for name, shown in site.shown_at_first.items():
        assert shown == site.shown_by_release(name), name


def test_each_study_is_listed_under_its_state(site):
    listed = {
        state: {name for name, uid in site.uids.items() if f" {uid} " in text.replace("\n", " \n")}
        for state, text in site.listed_at_first.items()
    }
    assert listed == {state: set(names.split()) for state, names in STATES.items()}
    assert set().union(*listed.values()) == site.uids.keys()


def test_the_audit_trail_is_unchanged(site):
    assert site.audit_at_first == site.reported["audit"]
    assert '"retracted"' in site.audit_at_first


def test_the_running_node_sends_nothing_for_a_finished_study_and_leaves_it_unchanged(site):
    for name in site.uids.keys() - UNFINISHED.keys():
        assert site.sent_once_idle[name] == [], name
        assert site.shown_once_idle[name] == site.shown_by_release(name), name


def test_the_running_node_sends_what_was_owed_once(site):
    for name, (state, notices) in UNFINISHED.items():
        sent, timeline = site.sent_once_idle[name], site.shown_by_release(name)["timeline"]
        assert site.shown_once_idle[name]["state"] == state, name
        assert site.shown_once_idle[name]["timeline"][: len(timeline)] == timeline, name
        assert sorted(descriptions(sent)) == notices or not notices, name
        assert len(sent) == (len(notices) or 4), name
    assert by_uid(site.sent_once_idle["result-owed"]) == site.stored_objects("result-owed")
    assert [len(site.shown_once_idle[name]["notices"]) for name in UNFINISHED] == [1, 1, 2, 1, 0, 0]


def test_the_console_finds_each_study_by_the_start_of_its_patient_id(site):
    with signed_in(site.node.web_port) as browser:
        for name in ("sent", "freed"):
            typed = {"text": site.images(name)[0].PatientID[:-1].swapcase(), "table": "studies"}
            assert site.uids[name] in browser.post("/export", data=typed).text


def test_the_console_exports_the_same_numbers_and_shows_every_study_with_its_images(site):
    exported, before = parse_export(site.export_once_idle), parse_export(site.reported["export"])
    before[site.uids["result-owed"], "whole_lung"]["state"] = "done"
    assert exported.pop((site.uids["queued"], "whole_lung"))
    assert exported == before

    with signed_in(site.node.web_port) as browser:
        pages = {name: browser.get(f"/studies/{uid}") for name, uid in site.uids.items()}
        assert {page.status_code for page in pages.values()} == {200}
        assert "Replaced: do not use this result" in pages["replaced"].text
        assert "kept no slices of this result: it was made by version 0.1.0" in pages["replaced"].text
        image = pages["replaced"].text.split("<figure>")[1].split('"')[1]
        assert browser.get(image).content.startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["held", "back-fill"])
def test_a_held_result_can_be_released(site, name):
    assert by_uid(site.sent_by_command("release", name)) == site.stored_objects(name)


def test_a_held_notice_can_be_released(site):
    assert descriptions(site.sent_by_command("release", "notice-held")) == [DECLINED]


def test_a_parked_object_can_be_retried(site):
    assert [each.Modality for each in site.sent_by_command("retry", "parked")] == ["SEG"]


def test_a_held_back_score_can_be_released_once_the_config_allows_it(site):
    settings = json.loads(site.config_file.read_text()) | {"research_scores": True}
    site.config_file.write_text(json.dumps(settings))
    site.node.reload(site.config.model_copy(update={"research_scores": True}))

    sent = by_uid(site.sent_by_command("release", "score-held-back", "--research"))

    assert len(sent) == 2
    assert sent.keys() < site.stored_objects("score-held-back").keys()


def test_a_sent_result_can_be_retracted(site):
    sent = site.sent_by_command("retract", "sent")

    assert sorted(descriptions(sent)) == [REJECTION, WITHDRAWAL]
    (note,) = [each for each in sent if each.Modality == "KO"]
    assert rejected_by(note) == site.stored_objects("sent").keys()


def test_retracting_a_withdrawn_result_also_rejects_its_withdrawal_page(site):
    name = "withdrawn-failed"
    results = site.shown_by_release(name)["results"]

    sent = site.sent_by_command("retract", name)

    (note,) = [each for each in sent if each.Modality == "KO"]
    assert results[0]["deliveries"] == ["pacs: 4 sent"]
    assert len(rejected_by(note)) == 5


@pytest.mark.parametrize(
    "name", ["replaced", "freed", "notice-cancelled", "notice-sent", "retracted", "limit-reached"]
)
def test_the_same_images_make_no_new_version_or_notice_when_analysed_again(site, name):
    before = site.shown_by_release(name)
    if name == "limit-reached":
        site.node.reload(site.config.model_copy(update={"limits": limits_with_no_replacements(site)}))

    sent = site.sent_for_images(name, site.images(name))

    site.node.reload(site.config)
    after = site.shown(name)
    assert sent == []
    assert (after["state"], after["notices"]) == (before["state"], before["notices"])
    assert versions(after) == versions(before)
    assert any("Analysing" in event for event in after["timeline"][len(before["timeline"]) :])


def limits_with_no_replacements(site):
    return site.config.limits.model_copy(update={"replacements": 0})


def versions(shown):
    return [result["title"] for result in shown["results"] if "version" in result["title"]]


def test_a_correction_after_a_withdrawal_makes_version_2(site):
    sent = site.sent_for_images("withdrawn", tiny.changed(site.images("withdrawn"), StudyID="NOSCORE"))

    (report,) = [each for each in sent if each.Modality == "SR"]
    assert "Version 2" in report.SeriesDescription


def test_a_result_says_that_it_replaces_the_releases_not_analysed_page(site):
    sent = site.sent_for_images("notice-owed", tiny.changed(site.images("notice-owed"), StudyID="NOSCORE"))

    pages = [each.ImageComments for each in sent if each.Modality != "SR"]
    assert {'"Not analysed" page' in comments for comments in pages} == {True}


@pytest.mark.parametrize("name", ["phantom-pair", "phantom-single", "phantom-film"])
def test_the_built_in_analyzers_recognise_the_releases_fingerprints(
    site_with_built_in_analyzers, phantom, name
):
    from analyzers.phantom.files import project_radiograph, radiograph_dataset

    site, images = site_with_built_in_analyzers, site_with_built_in_analyzers.images(name)
    slices = [each.astype("<i2").tobytes() for each in (*phantom.inspiration.hu, *phantom.expiration.hu)]
    pixels = [radiograph_dataset(project_radiograph(phantom)).PixelData] if name == "phantom-film" else slices
    for image, pixel_data in zip(images, pixels, strict=False):  # the archive has only their headers
        image.add_new("PixelData", "OW", pixel_data)

    sent = site.sent_for_images(name, images)

    before, after = site.shown_by_release(name), site.shown(name)
    assert (sent, after["state"], versions(after)) == ([], "done", versions(before))
    assert any("Analysing" in event for event in after["timeline"][len(before["timeline"]) :])


def test_the_model_gives_the_same_scores_and_is_still_validated(release, monkeypatch):
    import torch

    from analyzers.models.inference import load_model

    monkeypatch.setenv("PARENCHYMA_MODELS", str(release / "model-store"))
    model = load_model(release / "model", "cpu")

    for name, score in json.loads((release / "model-case/scores.json").read_text()).items():
        values = torch.from_numpy(np.load(release / "model-case" / name))
        assert model.predict(values[None, None])[0] == pytest.approx(score, abs=1e-5)
    assert model.card.evidence == "validated"


def test_the_models_roster_still_recognises_its_training_patients(release, tmp_path):
    shutil.copy(release / "model-case/MRN0-0.npy", tmp_path / "same-file.npy")
    np.save(tmp_path / "same-patient.npy", np.zeros((8, 8, 8)))
    labels = tmp_path / "labels.csv"
    labels.write_text("path,patient,label\nsame-file.npy,OTHER,0\nsame-patient.npy,MRN7001,1\n")

    outcome = run("evaluate", release / "model", labels, "--out", tmp_path / "evaluation")

    assert (outcome.exit_code, "trained on 2 of these" in outcome.stderr) == (2, True), outcome.output
