"""The worklist, upload, peers and models in Chromium."""

import csv
import re
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect
from pydicom.uid import generate_uid

from analyzers.protocol import installed_analyzers
from node.delivery.probe import RESULT_CLASSES
from tests.console.situations import PEERS, uploaded, with_two_patients
from tests.console.test_browser import names, running
from tests.filled_ledger import fill, identity
from tests.node import tiny
from tests.peers import LOOPBACK, Receiver

pytestmark = pytest.mark.slow


def row_of(page, uid):
    return page.locator(f"[id='study-{uid}']")


def refresh(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def exported_ids(page):
    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Studies (CSV)").click()
    return [
        row["patient_id"] for row in csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    ]


def test_the_list_and_the_export_follow_the_search_box_even_during_a_network_cut(open_console, make_console):
    console = make_console()
    for name, patient_id in (("García López^Ana", "G1"), ("Smith^Tom", "S1")):
        console.receive([tiny.dose_screen(generate_uid(), PatientName=name, PatientID=patient_id)])
    page = open_console(console.origin)
    page.route("**/search", lambda route: route.abort())

    page.get_by_role("searchbox").fill("garcia")
    expect(page.get_by_text("has not answered this search")).to_be_visible()
    expect(names(page).last).to_be_hidden()
    assert exported_ids(page) == ["G1"]

    page.unroute("**/search")
    refresh(page)
    expect(names(page)).to_have_text(["García López, Ana"])
    expect(names(page)).to_be_visible()


def test_rows_keep_their_place_under_the_pointer_and_their_focus_at_the_end_of_a_page(
    open_console, make_console
):
    console = make_console(delivery="hold")
    fill(console.ledger, 60)
    console.receive(tiny.make_pair(growing := generate_uid()))
    page = open_console(console.origin, viewport={"width": 1280, "height": 900})
    pointed = row_of(page, identity(2)["StudyInstanceUID"])
    pointed.hover()
    place = pointed.bounding_box()

    console.analyse()
    console.receive([tiny.dose_screen(new := generate_uid())])
    refresh(page)
    expect(page.locator("#list.has-new")).to_be_visible()
    expect(row_of(page, growing)).to_contain_text("Release")
    assert (pointed.bounding_box(), row_of(page, new).count()) == (pytest.approx(place, abs=1), 0)
    page.mouse.move(1, 1)
    expect(row_of(page, new)).to_be_attached()

    last = row_of(page, identity(22)["StudyInstanceUID"])
    last.get_by_role("link").focus()
    console.receive([tiny.dose_screen(generate_uid())])
    refresh(page)
    expect(last).to_contain_text("No longer on this page")
    expect(last.get_by_role("link")).to_be_focused()

    page.keyboard.press("ArrowDown")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    second = names(page).all_text_contents()
    for link in ("Older", "Newer"):
        with page.expect_navigation():
            page.get_by_role("link", name=link).click()
    expect(names(page)).to_have_text(second)


def test_a_row_that_needs_attention_says_why_and_offers_its_ways_out(open_console, make_console):
    with Receiver(refuse=RESULT_CLASSES.values()) as pacs:
        console = make_console(peers=PEERS | {"pacs": PEERS["pacs"] | {"port": pacs.port}})
        parked = console.study(AccessionNumber="A1234567")
        console.delivery_worker.deliver_next()
    held, blocked = uploaded(console), with_two_patients(console)  # none of them has been reviewed since
    page = open_console(console.origin)

    page.get_by_role("link", name="3 in need of attention").click()
    for uid, reason, actions in (
        (parked, "pacs: The peer does not accept", ["Resend", "Send…", "Cancel delivery…"]),
        (held, "Held for pacs, because it was uploaded", ["Release…", "Send…", "Cancel delivery…"]),
        (blocked, "choose the patient", ["Choose patient…"]),
    ):
        expect(row_of(page, uid)).to_contain_text(reason)
        expect(row_of(page, uid).locator(".actions > *")).to_have_text(actions)
    page.get_by_text("A1234567").dblclick()
    assert page.evaluate("getSelection().toString().trim()") == "A1234567"

    page.get_by_role("link", name="Release…").click()
    page.get_by_role("button", name="Release").click()
    page.goto("/")
    page.get_by_role("button", name="Resend").click()
    page.wait_for_url(f"**/studies/{parked}*")
    assert {console.report(uid).state for uid in (parked, held)} == {"sending"}


def test_a_paused_list_is_cleared_when_its_sign_in_ends(open_console, make_console):
    console = make_console()
    page = open_console(console.origin)
    page.get_by_role("button", name="Live").click()

    console.reload(web={"tokens": {"admin": "new"}})

    page.wait_for_url("**/sign-in")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()


def test_an_upload_that_was_cut_can_be_repeated_and_may_have_an_archive(open_console, make_console, tmp_path):
    console, uid = make_console(), generate_uid()
    first, second, *rest = map(tiny.as_bytes, tiny.make_pair(uid))
    paths = [tmp_path / name for name in ("1.dcm", "2.dcm", "rest.ZIP")]
    paths[0].write_bytes(first)
    paths[1].write_bytes(second)
    with zipfile.ZipFile(paths[2], "w") as archive:
        for number, content in enumerate(rest):
            archive.writestr(f"disc/{number}", content)
    page = open_console(console.origin)
    page.goto("/upload")
    page.get_by_label("Send the images along").check()

    page.route("**/upload?*", lambda route: route.abort(), times=2)
    page.get_by_label("Choose files").set_input_files(paths)
    expect(page.get_by_role("status")).to_have_text(re.compile("Finished.* 2 not stored"))
    page.get_by_label("Choose files").set_input_files(paths)

    expect(page.get_by_role("status")).to_have_text(f"Finished: {2 + len(rest)} files stored.")
    expect(page.locator("#refused")).to_be_hidden()
    assert (len(console.stored_files()), console.report(uid).sends_images) == (2 + len(rest), True)


class Forbidding(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)


def test_echo_warns_of_a_peer_that_answers_but_may_take_no_result(open_console, make_console):
    with (
        Receiver(refuse=RESULT_CLASSES.values()) as pacs,
        running(ThreadingHTTPServer((LOOPBACK, 0), Forbidding)) as port,
    ):
        peers = {
            "pacs": PEERS["pacs"] | {"port": pacs.port},
            "cloud": {"url": f"http://{LOOPBACK}:{port}/web"},
        }
        console = make_console(peers=peers)
        console.study()
        console.delivery_worker.deliver_next()
        page = open_console(console.origin)
        page.goto("/peers")

        for name, words in (
            ("pacs", "refuses all of the results.*Last delivery error: The peer"),
            ("cloud", "403"),
        ):
            page.get_by_role("button", name=f"Echo {name}").click()
            expect(page.get_by_role("region", name=name)).to_contain_text(
                re.compile(f"Answers, with a warning.*{words}", re.S)
            )


def test_a_model_that_no_rule_runs_is_not_in_use_and_simulated_maps_are_not_patients(
    open_console, make_console
):
    console = make_console(
        analyzers=installed_analyzers(), rules=[{"name": "x-rays", "analyzers": ["cf_ild"]}]
    )
    page = open_console(console.origin)
    page.goto("/models")

    copd = page.locator(".model", has_text="copd-starter")
    expect(copd).to_contain_text(
        re.compile("Not in use.*No rule runs.*800 simulated maps with the finding", re.S)
    )
    expect(copd).not_to_contain_text(re.compile("patients (with|of)|training patients"))
    expect(page.locator(".model", has_text="cf-ild-starter")).to_contain_text("In service")
