"""A study's page, its buttons and its slice viewer, in Chromium."""

import re
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from urllib.parse import parse_qsl

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from pydicom.uid import SegmentationStorage

from analyzers.ct import measures, segments
from analyzers.dicom.stacks import find_stacks
from analyzers.errors import NotApplicableError
from analyzers.results import Measure
from tests.console import marked, situations
from tests.console.harness import ConsoleHarness
from tests.console.test_browser import WEAKEST_CONTRAST, press
from tests.node import tiny
from tests.peers import Receiver, free_port
from tests.web.harness import TOKEN

pytestmark = pytest.mark.slow

BACKGROUND, ALIGNED, MARK = (51, 51, 51), (153, 153, 153), (255, 255, 255)
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """A console whose results are held, and have marks at known places."""
    with ConsoleHarness(
        tmp_path_factory.mktemp("held"), analyzers=[marked.Marked()], delivery="hold"
    ) as console:
        yield console


def open_viewer(open_console, console, **options):
    uid, page = console.study(marked.make_pair), open_console(console.origin, **options)
    page.goto(f"/studies/{uid}")
    page.get_by_role("link", name="Scroll through the slices").click()
    shows(page, "Axial 21 of 40")
    return uid, page


def shows(page, caption):
    expect(page.locator("#caption")).to_contain_text(caption)


def box_of(page, colour):
    """Return the left, top, width and height of what has this colour on the canvas, in pixels."""
    url = page.evaluate("document.querySelector('canvas').toDataURL()")
    pixels = np.asarray(Image.open(BytesIO(b64decode(url.partition(",")[2]))).convert("RGB"), int)
    rows, columns = np.nonzero((abs(pixels - colour) <= 2).all(2))
    return np.array([columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1])


def mark_in_mm(page, width_mm):
    """Return the mark's box from the image's corner. One scale serves both axes, so distortion would show."""
    image, mark = box_of(page, BACKGROUND), box_of(page, MARK)
    return (mark - [*image[:2], 0, 0]) * width_mm / image[2]


def markers(page):
    return "".join(
        page.locator(f"#marker-{side}").inner_text() for side in ("left", "right", "top", "bottom")
    )


def test_a_held_result_is_scrolled_in_three_true_planes_and_released(open_console, held):
    uid, page = open_viewer(open_console, held)
    page.keyboard.press("PageUp")
    page.keyboard.press("ArrowUp")
    page.get_by_label("None").check()
    expect(page.locator("#legend li")).to_have_count(0)
    shows(page, "Axial 10 of 40")

    # The mark is 6 mm from the right and the front, and 12 from the top. Its edges are blurred.
    assert (markers(page), mark_in_mm(page, 70)) == ("RLAP", pytest.approx([6.5, 7, 23, 22], abs=1))
    left, top, width, height = box_of(page, MARK).tolist()
    page.locator("#picture").click(position={"x": left + width / 2 + 1, "y": top + height / 2 + 1})
    page.keyboard.press("c")
    shows(page, "Coronal 10 of 35")
    assert (markers(page), mark_in_mm(page, 70)) == ("RLSI", pytest.approx([6.5, 13.5, 23, 21], abs=1))
    page.get_by_label("Sagittal").check()
    shows(page, "Sagittal 19 of 70")
    assert (markers(page), mark_in_mm(page, 70)) == ("APSI", pytest.approx([7, 13.5, 22, 21], abs=1))

    page.get_by_label("Lobes").check()
    page.get_by_label("Opacity").fill("100")
    expect(page.locator("#legend li").first).to_have_text("Right upper lobe")
    lobe, image = box_of(page, segments.LOBES[0].colour_rgb), box_of(page, BACKGROUND)
    assert lobe[2:] * 70 / image[2] == pytest.approx([24, 24], abs=0.7)

    page.get_by_label("Axial").check()
    page.get_by_label("Expiration, aligned").check()
    shows(page, re.compile(r"Axial 10 of 40\s+Expiration, aligned"))
    assert box_of(page, ALIGNED)[0] > box_of(page, segments.LOBES[0].colour_rgb)[[0, 2]].sum()

    press(page, "Release")
    expect(page.get_by_role("alert")).to_contain_text("Released")
    assert held.report(uid).state == "sending"


def test_the_wheel_keys_and_fingers_scroll_and_zoom_on_a_phone(open_console, held):
    _, page = open_viewer(open_console, held, **PHONE)
    page.locator("#picture").hover()
    zoom, devtools = page.get_by_label("Zoom"), page.context.new_cdp_session(page)

    def drag(*steps):
        top = page.locator("#picture").bounding_box()["y"]
        for kind, points in zip(("touchStart", "touchMove", "touchEnd"), (*steps, ()), strict=True):
            touches = [{"x": x, "y": top + y} for x, y in points]
            devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    page.mouse.wheel(0, 120)
    shows(page, "Axial 22 of 40")
    drag([(180, 100)], [(180, 140)])
    shows(page, "Axial 32 of 40")
    page.keyboard.press("End")
    page.keyboard.press("ArrowDown")
    shows(page, "Axial 40 of 40")
    page.get_by_label("Slice", exact=True).fill("9")
    page.locator("#picture").press("o")
    page.keyboard.press("o")
    expect(page.locator("#legend li")).to_have_count(0)
    shows(page, "Axial 10 of 40")

    page.locator("#picture").hover()
    whole = box_of(page, MARK)
    drag([(150, 100), (210, 100)], [(120, 100), (240, 100)])
    expect(zoom).to_have_value(re.compile(r"^(2|1\.9)"))
    for key in ("Shift+ArrowLeft", "Shift+ArrowUp") * 10:
        page.keyboard.press(key)
    assert box_of(page, MARK) == pytest.approx(2 * whole, abs=6)

    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(WEAKEST_CONTRAST) >= 4.5, scheme


def test_an_open_viewer_shows_no_slice_that_failed_to_load_or_whose_result_was_retracted(open_console, held):
    uid, page = open_viewer(open_console, held)

    page.route("**/slices/*/*/0/21", lambda route: route.abort())
    page.keyboard.press("ArrowDown")
    shows(page, "could not be loaded")
    assert box_of(page, (0, 0, 0))[2] == page.evaluate("document.querySelector('canvas').width")
    page.keyboard.press("ArrowDown")
    shows(page, "Axial 23 of 40")

    held.press(uid, "retract")
    expect(page.get_by_role("alert")).to_contain_text("do not use this result")
    expect(page.locator("canvas")).to_be_hidden()


def test_a_double_click_acts_once_and_says_so_until_someone_acts_again(open_console, make_console):
    console = make_console(delivery="hold")
    uid, page = console.study(), open_console(console.origin)

    def first_click_arrives_too(route):
        form = dict(parse_qsl(route.request.post_data))
        page.request.post(route.request.url, form=form, headers={"Origin": console.origin})
        route.continue_()

    for label, said in (("Release", "Released 4 held objects."), ("Retract", "Retracted 4 objects sent to")):
        page.goto(f"/studies/{uid}/{label.lower()}")
        page.route(f"**/{label.lower()}", first_click_arrives_too, times=1)
        page.get_by_role("button", name=label).click()
        expect(page.get_by_role("alert")).to_contain_text(said)
        console.deliver()
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text(said)
    assert (len(console.audit("released")), len(console.audit("retracted"))) == (1, 1)

    console.press(uid, "rerun")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_rerun_that_was_opened_before_a_colleagues_retraction_does_nothing(open_console, console):
    uid, page = console.study(), open_console(console.origin)
    console.deliver()
    page.goto(f"/studies/{uid}/rerun")

    console.press(uid, "retract")
    page.get_by_role("button", name="Rerun").click()

    expect(page.get_by_role("alert")).to_contain_text("Nothing was done")
    assert console.versions(uid) == [("tiny_pair", 1, "retracted")]


def test_a_retraction_says_that_a_pacs_which_is_down_has_not_been_told(open_console, make_console):
    console = make_console(pacs_port=free_port())
    uid, page = console.study(), open_console(console.origin)
    console.deliver()
    page.goto(f"/studies/{uid}")

    press(page, "Retract")
    expect(page.get_by_role("alert")).to_contain_text("sent to pacs")
    console.review()
    console.delivery_worker.deliver_next()
    page.reload()
    expect(page.locator("#state")).to_contain_text("pacs has not been told yet")
    assert "pacs has not been told yet" in console.page("/")

    console.pass_time(minutes=5)
    console.deliver()
    page.reload()
    expect(page.locator("#state")).to_contain_text("Retracted")
    expect(page.locator("#state")).not_to_contain_text("not been told")


def test_a_confirmation_that_outlived_its_session_says_that_nothing_was_done(open_console, held):
    uid, page = held.study(marked.make_pair), open_console(held.origin)
    page.goto(f"/studies/{uid}/release")

    page.context.clear_cookies()  # to the node, as after a restart, the browser has no session
    page.get_by_role("button", name="Release").click()
    expect(page.locator("main")).to_contain_text("Nothing was done")
    page.get_by_label("Name").fill("admin")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")

    expect(page.get_by_role("alert")).to_contain_text("no longer signed in when you pressed “Release”")
    expect(page.locator("#state")).to_contain_text("Held")


def test_each_stuck_study_has_its_way_out_on_its_page(open_console, make_console):
    with Receiver(refuse=[SegmentationStorage]) as pacs:
        peers = situations.PEERS | {"pacs": situations.PEERS["pacs"] | {"port": pacs.port}}
        console = make_console(peers=peers)
        parked, page = console.study(), open_console(console.origin)
        while console.delivery_worker.deliver_next():
            pass
    page.goto(f"/studies/{parked}")
    expect(page.locator(".timeline")).to_contain_text("parked until you press “Resend”")
    page.get_by_role("button", name="Resend").click()
    expect(page.get_by_role("alert")).to_contain_text("to be tried again")
    press(page, "Cancel delivery")
    page.get_by_role("link", name="Send…").click()
    page.get_by_label("archive").check()
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("to be sent to archive")

    page.goto(f"/studies/{situations.with_two_patients(console)}")
    page.get_by_role("link", name="Choose patient…").click()
    page.get_by_label("Zoë").check()
    page.get_by_role("button", name="Choose patient").click()
    expect(page.get_by_role("alert")).to_contain_text("Chose the patient")


class Varied(tiny.TinyScoreAlone):
    """Gives what the first series' description names."""

    def run(self, case):
        kind = find_stacks(case.study)[0][0].description
        if kind == "hip":
            raise NotApplicableError("No image of this study is a chest radiograph.")
        if kind == "two films":
            (result,) = super().run(case)
            return [replace(result, inputs={"image": source}) for source in result.inputs.values()]
        (result,) = tiny.TinyPair().run(case)
        every = {each: -888.8 for each in vars(measures).values() if isinstance(each, Measure)}
        region = replace(result.findings.regions[0], values=every)
        regions = (region, replace(region, segment=segments.UPPER_AND_MIDDLE_LOBES))
        lobes = replace(result.findings.label_maps[0], key="lobes", segments=(regions[1].segment,))
        maps = (*result.findings.label_maps, lobes)
        return [replace(result, findings=replace(result.findings, regions=regions, label_maps=maps))]


def test_a_hip_has_no_button_two_films_have_two_headings_and_wide_tables_fit(open_console, make_console):
    console = make_console(analyzers=[Varied()])
    hip, films, wide = (console.study(SeriesDescription=kind) for kind in ("hip", "two films", "wide"))
    page = open_console(console.origin, viewport={"width": 1280, "height": 800})

    assert (console.report(hip).state, console.buttons(hip)) == ("ignored", [])

    page.goto(f"/studies/{films}")
    expect(page.locator(".result h2")).to_contain_text(["(1 of 2): series 2", "(2 of 2): series 3"])

    page.goto(f"/studies/{wide}")
    page.get_by_text("More numbers").click()
    assert page.locator(".numbers thead .number").count() > 20
    assert page.evaluate(
        "[...document.querySelectorAll('.scroller')].every((e) => e.scrollWidth <= e.clientWidth)"
    )
