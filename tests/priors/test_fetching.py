"""`fetch_priors_from`, against a real Orthanc, by C-FIND with C-MOVE and by QIDO with WADO."""

from contextlib import ExitStack

import pytest
from pydicom.uid import generate_uid

from node.backfill import fetcher, priors
from node.config import load_config
from node.errors import ConfigError
from node.ledger import admin_actions, fetches
from node.ledger.tables import FetchRow
from node.retention import delete_study
from tests.backfill.test_fetch import DICOMWEB
from tests.identity.steps import free
from tests.intake.callers import listening
from tests.node import tiny
from tests.peers import LOOPBACK, Orthanc, free_port, write_config
from tests.priors.visits import Scan, settle

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("orthanc"), DICOMWEB) as orthanc:
        yield orthanc


@pytest.fixture
def in_pacs(orthanc):
    """Store scans of a patient that no other test has."""
    patient_id = generate_uid()[-20:]

    def store(year, **attributes):
        scan = Scan(year, **({"PatientID": patient_id} | attributes))
        for image in scan.images:
            orthanc.call("POST", "/instances", tiny.as_bytes(image))
        return scan

    return store


@pytest.fixture
def make_node(orthanc, make_harness):
    def make(source="pacs", **settings):
        peers = {
            "pacs": {"ae_title": orthanc.ae_title, "host": LOOPBACK, "port": orthanc.dicom_port},
            "archive": {"ae_title": "DOWN", "host": LOOPBACK, "port": free_port()},
            "web": {"url": f"http://{LOOPBACK}:{orthanc.http_port}/dicom-web"},
        }
        node = make_harness(peers=peers, fetch_priors_from=source, **settings)
        orthanc.add_node(stack.enter_context(listening(node)))
        node.fetcher = fetcher.Fetcher(node.site, node.intake)
        return node

    with ExitStack() as stack:
        yield make


def fetch_all(node):
    """Fetch and analyse until no search is left. Return the UIDs of the studies that were requested."""
    while node.fetcher.search_for_prior():
        node.fetcher.fetch_next()
        settle(node)
    return node.do(lambda ledger: [row.study_uid for row in ledger.query(FetchRow).order_by(FetchRow.id)])


@pytest.mark.parametrize("source", ["pacs", "web"])
def test_the_latest_earlier_chest_ct_is_fetched_compared_and_not_sent(make_node, in_pacs, source):
    node, prior, later = make_node(source), in_pacs(2020, StudyDescription="CT chest, abdomen"), in_pacs(2024)
    in_pacs(2018)
    in_pacs(2021, StudyDescription="CT head")
    in_pacs(2022, Modality="MR")
    in_pacs(2025)

    assert settle(node, later) == {}
    assert node.report(later.uid).state == "done"
    assert fetch_all(node) == [prior.uid]

    assert settle(node) == {later.uid: prior.date}
    assert {each.StudyInstanceUID for each in node.received["pacs"].values()} == {later.uid}
    assert node.stored_states() == {prior.uid: "done", later.uid: "done"}
    free(node, prior.uid)


def test_a_fetched_ct_that_is_not_of_the_chest_is_followed_by_the_next_up_to_a_limit(make_node, in_pacs):
    node = make_node(notify_declined=True)
    scans = [in_pacs(2023 - age, StudyID="UNFIT") for age in range(priors.MAX_FETCHES + 1)]
    settle(node, later := in_pacs(2024))

    assert fetch_all(node) == [scan.uid for scan in scans[:-1]]
    assert {each.StudyInstanceUID for each in node.received["pacs"].values()} == {later.uid}


@pytest.mark.parametrize("source", ["pacs", "web"])
def test_the_same_id_from_another_issuer_is_not_fetched_and_does_not_end_the_search(
    make_node, in_pacs, source
):
    node, prior = make_node(source), in_pacs(2018, IssuerOfPatientID="HERE")
    in_pacs(2022, IssuerOfPatientID="ELSEWHERE")
    settle(node, in_pacs(2020, IssuerOfPatientID="ELSEWHERE"))
    assert fetch_all(node) == []
    settle(node, in_pacs(2024, IssuerOfPatientID="HERE"))
    assert fetch_all(node) == [prior.uid]


def test_nothing_is_fetched_if_the_node_has_a_prior(make_node, in_pacs):
    node, oldest = make_node(), in_pacs(2018)
    in_pacs(2020)
    settle(node, oldest, in_pacs(2024))
    assert fetch_all(node) == []


def test_nothing_is_fetched_for_a_placeholder_id_or_a_back_fill(make_node, in_pacs):
    node, filled = make_node(), in_pacs(2024)
    in_pacs(2020)
    in_pacs(2020, PatientID="Anonymous")
    node.do(fetches.request, [filled.uid], "pacs", "admin", send=True)
    node.fetcher.fetch_next()
    settle(node, in_pacs(2024, PatientID="Anonymous"))

    assert fetch_all(node) == [filled.uid]


def test_under_hold_only_the_new_study_waits_and_its_prior_can_still_be_sent(make_node, in_pacs):
    node, prior, later = make_node(delivery="hold"), in_pacs(2020), in_pacs(2024)
    settle(node, later)
    fetch_all(node)
    assert node.stored_states() == {prior.uid: "done", later.uid: "held"}
    assert node.do(admin_actions.releasable) == [later.uid]

    node.act(admin_actions.release, later.uid)

    assert settle(node) == {later.uid: prior.date}
    assert node.act(admin_actions.send_to, prior.uid, "pacs", node.config)
    assert {each.StudyInstanceUID for each in node.send()} == {prior.uid}


def test_under_hold_a_new_version_does_not_carry_a_fetched_prior_past_the_person(make_node, in_pacs):
    node, oldest, prior, later = make_node(delivery="hold"), in_pacs(2018), in_pacs(2020), in_pacs(2024)
    settle(node, prior, later)
    node.studies("release", "--all")
    assert settle(node) == {later.uid: prior.date}

    assert fetch_all(node) == [oldest.uid]

    assert settle(node) == {}
    assert node.report(later.uid).state == "held"


def test_a_peer_that_is_down_is_asked_again_for_a_day(make_node, in_pacs, monkeypatch):
    monkeypatch.setattr(fetcher, "PAUSE_SECONDS", 0)
    node, later = make_node("archive"), in_pacs(2024)
    settle(node, later)
    for _ in range(2):
        assert node.fetcher.search_for_prior()
        node.pass_time(hours=13)

    assert fetch_all(node) == []
    report = node.report(later.uid)
    assert sum("search for a prior" in each.message for each in report.events) == 1
    assert report.state == "done"


def test_deleting_the_new_study_ends_the_request_for_its_prior(make_node, in_pacs):
    node, later = make_node(), in_pacs(2024)
    in_pacs(2020)
    settle(node, later)
    assert node.fetcher.search_for_prior()

    delete_study(node.site, later.uid, "admin")

    assert not node.fetcher.fetch_next()


def test_the_setting_must_name_a_peer_that_can_be_called(tmp_path):
    with pytest.raises(ConfigError, match=r"No peer with a port or a url is named 'pax'.*pacs"):
        load_config(write_config(tmp_path, 1, fetch_priors_from="pax"))
