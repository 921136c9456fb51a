"""The console in Chromium, on a running node with a real PACS."""

import re
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
import trustme
from playwright.sync_api import expect
from pydicom.uid import SegmentationStorage, generate_uid

from node.config import load_config
from node.service import Node
from tests.console.harness import FORMULA_NAME, HTML_NAME, SCORED
from tests.filled_ledger import fill, identity
from tests.node import tiny
from tests.peers import LOOPBACK, Receiver, send, wait_for, write_config
from tests.web.harness import WEB

pytestmark = pytest.mark.slow

# The weakest contrast of any text against what lies behind it (WCAG 2.2, 1.4.3).
WEAKEST_CONTRAST = """() => {
  const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const luminance = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("body *")].filter((e) => e.textContent.trim()).map((e) => {
    const ratio = luminance(getComputedStyle(e).color) / luminance(behind(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield server.server_address[1]
        server.shutdown()


def press(page, label):
    page.get_by_role("link", name=f"{label}…", exact=True).click()
    page.get_by_role("button", name=label, exact=True).click()


def names(page):
    return page.locator("#list tbody th a")


def test_release_resend_rerun_and_retract_reach_the_pacs(open_console, tmp_path):
    def kinds(pacs):
        return [one.SeriesDescription for one in pacs.stored if one.Modality in ("SR", "SEG", "KO")]

    with Receiver(refuse=[SegmentationStorage]) as without_seg:
        config = load_config(write_config(tmp_path, without_seg.port, web=WEB, delivery="hold"))
        with Node(config, tiny.ANALYZERS) as node:
            page, uid = open_console(f"http://{LOOPBACK}:{node.web_port}"), generate_uid()
            send(node.port, tiny.make_pair(uid))
            names(page).click()
            state = page.locator("#state")
            expect(state).to_contain_text("Held")
            assert without_seg.stored == []

            press(page, "Release")
            expect(state).to_contain_text("Parked")
            assert kinds(without_seg) == ["Tiny SR"]

            with Receiver() as pacs:
                node.reload(load_config(write_config(tmp_path, pacs.port, web=WEB)))
                page.get_by_role("button", name="Resend").click()
                expect(state).to_contain_text("Done")
                assert kinds(pacs) == ["Lungs SEG"]

                press(page, "Rerun")
                expect(page.get_by_text("Replaced: do not use this result")).to_be_visible()
                expect(state).to_contain_text("Done")
                assert kinds(pacs)[-1] == "Tiny SR (Version 2, replaces 1)"

                page.get_by_role("link", name="Retract…").click()
                page.get_by_label("Quality").check()
                page.get_by_role("button", name="Retract").click()
                (note,) = wait_for(lambda: [one for one in pacs.stored if one.Modality == "KO"])
                assert note.ConceptNameCodeSequence[0].CodeValue == "113001"


def test_the_keyboard_alone_finds_and_releases_a_study(open_console, make_console):
    console = make_console(delivery="hold")
    console.study(PatientName="Other^Otto")
    uid, page = console.study(), open_console(console.origin)
    focused = page.locator(":focus")

    page.keyboard.press("Tab")
    expect(focused).to_have_text("Skip to content")
    assert focused.bounding_box()["width"] > 50
    page.keyboard.type("/zoë mül")
    expect(names(page)).to_have_text(["Müller, Zoë"])
    assert re.fullmatch(r".*/\?search=[0-9a-f]+", page.url)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/studies/{uid}")
    assert "Müller" not in page.title()

    for label, path in (("Release…", "/release"), ("Release", "?message=*")):
        for key in ("Tab", "Enter", "Tab"):
            page.keyboard.press(key)
        expect(focused).to_have_text(label)
        expect(focused).to_have_css("outline-style", "solid")
        page.keyboard.press("Enter")
        page.wait_for_url(f"**/studies/{uid}{path}")
    assert console.due()


def test_a_refresh_keeps_the_focus_and_the_scroll_and_a_sign_out_clears_the_screen(
    open_console, make_console
):
    console = make_console()
    fill(console.ledger, 30)
    page = open_console(console.origin, viewport={"width": 1280, "height": 500})
    link = page.locator(f"a[href$='{identity(15)['StudyInstanceUID']}']")
    link.focus()
    place = link.bounding_box()

    console.receive([tiny.dose_screen(generate_uid())])

    expect(names(page).first).to_have_text("Müller, Zoë")
    expect(link).to_be_focused()
    assert link.bounding_box() == pytest.approx(place, abs=1)

    console.reload(web={"tokens": {"admin": "new"}})
    page.wait_for_url("**/sign-in")


def test_everything_but_upload_works_without_javascript(open_console, make_console):
    console = make_console(delivery="hold")
    console.study()
    console.study(PatientName=FORMULA_NAME, PatientID="E1")
    page = open_console(console.origin, java_script_enabled=False)

    page.get_by_role("searchbox").fill("e1")
    page.get_by_label("State").select_option("Needs attention")
    page.get_by_role("button", name="Search", exact=True).click()
    expect(names(page)).to_have_text(['=HYPERLINK("x"), Eve'])
    with page.expect_download() as download:
        page.get_by_text("Export", exact=True).click()
        page.get_by_role("button", name="Results (CSV)").click()
    names(page).click()
    press(page, "Release")
    page.get_by_role("button", name="Sign out").click()

    _, row = download.value.path().read_text("utf-8-sig").splitlines()
    assert row.startswith('E1,"\'=HYPERLINK(""x"")^Eve",')
    assert console.due()
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()


def test_dropped_folders_and_chosen_files_are_stored_and_each_refusal_is_explained(
    open_console, make_console, tmp_path
):
    console, uid, folder = make_console(limits={"object_mb": 1}), generate_uid(), tmp_path / "disc"
    console.study()
    images = [tiny.as_bytes(image) for image in tiny.make_series(uid, slices=105, PatientName=HTML_NAME)]
    unfit = {"notes.txt": b"Hello", "cut": images[0][:-9], "big": bytes(2**20 + 1), "scans.zip": b"PK"}
    unfit["ours.dcm"] = tiny.as_bytes(console.deliver()[0])
    (folder / "inner").mkdir(parents=True)
    for name, content in [*unfit.items(), *((f"inner/{n}", image) for n, image in enumerate(images[1:]))]:
        (folder / name).write_bytes(content)
    page = open_console(console.origin)
    page.goto("/upload")

    devtools = page.context.new_cdp_session(page)
    dragged = {"x": 400, "y": 300, "data": {"items": [], "files": [str(folder)], "dragOperationsMask": 1}}
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind} | dragged)
    expect(page.get_by_role("status")).to_have_text("Finished: 104 files stored, 5 not stored.")
    page.get_by_label("Choose files").set_input_files({"name": "one", "mimeType": "", "buffer": images[0]})

    expect(page.locator("#stored li")).to_contain_text([re.compile("<img src=x .*105 files")])
    reasons = {
        "notes.txt": "unreadable",
        "cut": "truncated",
        "big": "object_mb",
        "zip": "cut short",
        "ours": "result",
    }
    for name, reason in reasons.items():
        expect(page.locator("#refused details", has_text=re.compile(rf"disc/\S*{name}"))).to_contain_text(
            reason
        )
    assert [series.images for series in console.report(uid).series] == [105]
    assert ("admin", uid) in [entry[:2] for entry in console.audit("sent")]


def test_every_page_escapes_html_and_is_legible_in_both_themes_on_a_narrow_screen(open_console, make_console):
    console = make_console(analyzers=SCORED, delivery="hold")
    uid = console.study(PatientName=HTML_NAME, StudyDescription="<script>alert(2)</script>")
    page = open_console(console.origin, viewport={"width": 360, "height": 700})

    for path in (
        "/",
        f"/studies/{uid}",
        f"/studies/{uid}/retract",
        "/upload",
        "/peers",
        "/models",
        "/nowhere",
    ):
        page.goto(path)
        if path == "/" or uid in path:
            expect(page.locator("main")).to_contain_text("<img src=x onerror=alert(1)>, </a><b>Bobby")
            expect(page.locator("main")).to_contain_text("<script>alert(2)</script>")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(WEAKEST_CONTRAST) >= 4.5, (path, scheme)


def test_a_form_on_another_port_of_the_same_host_changes_nothing(browser, make_console, tmp_path):
    console = make_console(delivery="hold")
    uid, folder = console.study(), tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "index.html").write_text(
        f'<form method="post" action="{console.origin}/studies/{uid}/release">'
        f'<button name="seen" value="{console.confirmation(uid, "release")["seen"]}">Win</button></form>'
    )
    elsewhere = ThreadingHTTPServer((LOOPBACK, 0), partial(SimpleHTTPRequestHandler, directory=folder))
    with running(elsewhere) as port, closing(browser.new_page()) as page:
        page.context.add_cookies(
            [{"name": n, "value": v, "url": console.origin} for n, v in console.user.cookies.items()]
        )
        page.goto(f"http://{LOOPBACK}:{port}/")
        with page.expect_response("**/release") as answer:
            page.get_by_role("button").click()

        assert "parenchyma" in answer.value.request.header_value("cookie")
        assert answer.value.status == 403
    assert console.due() == []


def test_the_console_works_behind_a_tls_proxy_that_adds_no_forwarding_headers(open_console, make_console):
    console, tls = make_console(delivery="hold"), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert(LOOPBACK).configure_cert(tls)
    console.study()

    class Relay(BaseRequestHandler):
        def handle(self):
            with suppress(OSError), tls.wrap_socket(self.request, True) as outer, console.connect() as inner:
                other = {outer: inner, inner: outer}
                while chunk := (source := select(list(other), [], [])[0][0]).recv(2**16):
                    other[source].sendall(chunk)

    proxy = ThreadingTCPServer((LOOPBACK, 0), Relay)
    proxy.daemon_threads = True
    with running(proxy) as port:
        page = open_console(f"https://{LOOPBACK}:{port}", ignore_https_errors=True)
        names(page).click()
        press(page, "Release")
        expect(page.get_by_role("alert")).to_contain_text("Released")

    assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
