"""The button in Orthanc Explorer, and the routes behind it."""

import json
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect, sync_playwright
from pydicom.uid import MRImageStorage, generate_uid

from tests.peers import LOOPBACK, Receiver, system_program
from tests.plugin.harness import PluginOrthanc, ct, uids

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def node():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def orthanc(node, tmp_path_factory):
    with PluginOrthanc(
        tmp_path_factory.mktemp("button"), node.port, {"Automatic": False}, StableAge=3600
    ) as it:
        yield it


@pytest.fixture(autouse=True)
def _nothing_received(node):
    node.received.clear()


def ask(orthanc, study_id, method="POST", headers=JSON, query=""):
    connection = HTTPConnection(LOOPBACK, orthanc.http_port, timeout=60)
    body = b"{}" if method in ("POST", "PUT") else None
    connection.request(method, f"/parenchyma/studies/{study_id}/analyse{query}", body, headers)
    response = connection.getresponse()
    content = response.read()
    connection.close()
    return response.status, content


def mr():
    return ct(generate_uid(), SOPClassUID=MRImageStorage, Modality="MR")


def test_a_request_sends_a_study_that_would_not_be_sent_automatically(orthanc, node):
    images, sent = ct(generate_uid()), orthanc.status()["Sent"]
    study_id = orthanc.add(images)
    assert orthanc.pending_studies() == []
    status, content = ask(orthanc, study_id)
    assert (status, json.loads(content)["Node"]) == (200, "parenchyma")
    orthanc.wait_until_sent()
    assert uids(node.received) == uids(images)
    assert orthanc.status()["Sent"] == sent + 1


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"method": "GET"}, 405),
        ({"method": "PUT"}, 405),
        ({"headers": {}}, 415),
        ({"headers": {"Content-Type": "text/plain; application/json"}}, 415),
        ({"headers": {"Content-Type": "application/x-www-form-urlencoded"}}, 415),
        ({"method": "GET", "headers": {}, "query": "?_method=post"}, 400),  # Orthanc cannot fake a POST
        ({"headers": JSON | {"Sec-Fetch-Site": "cross-site"}}, 403),
        ({"headers": JSON | {"Sec-Fetch-Site": "same-site"}}, 403),
    ],
)
def test_requests_from_links_forms_and_other_sites_are_refused(orthanc, node, request_, status):
    assert ask(orthanc, orthanc.add(ct(generate_uid())), **request_)[0] == status
    assert (orthanc.status()["Owed"], node.received) == ([], [])


def test_a_missing_study_and_one_with_nothing_to_analyse_are_refused(orthanc):
    assert ask(orthanc, "0123-abcd")[0] == 404
    assert ask(orthanc, orthanc.add(mr()))[0] == 422


@pytest.mark.slow
def test_the_button_sends_the_displayed_study_and_says_what_happened(orthanc, node, tmp_path):
    images = ct(generate_uid(), StudyDescription="CT chest")
    study_ids = orthanc.add(mr()), orthanc.add(images)
    notes = "Not queued. It has no CT or radiograph.", "Queued. Reload in a few minutes for any new results."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=system_program("chromium")).new_page()
        for study_id, note in zip(study_ids, notes, strict=True):
            page.goto(f"http://{LOOPBACK}:{orthanc.http_port}/app/explorer.html#study?uuid={study_id}")
            expect(page.locator("#list-series")).to_contain_text(
                "MR" if "Not" in note else "CT", timeout=60_000
            )
            expect(page.locator("#parenchyma-note")).to_be_hidden()
            page.get_by_role("link", name="Analyse lungs").click()
            expect(page.get_by_role("status")).to_have_text(note, timeout=60_000)
        page.screenshot(path=tmp_path / "button.png")
    orthanc.wait_until_sent()
    assert uids(node.received) == uids(images)
