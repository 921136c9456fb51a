import re

import pytest

from tests.console import situations
from tests.console.harness import HTML_NAME, listed, text_of
from tests.node import tiny


def choices(console, uid, action):
    return re.findall(r'name="choice" value="(.*?)"', console.page(f"/studies/{uid}/{action}"))


def test_choosing_a_patient_says_how_many_images_it_deletes_and_unblocks_the_study(console):
    uid = situations.with_two_patients(console)
    page = console.page(f"/studies/{uid}/choose")

    assert re.search(
        r"Zoë.* 4 images .* deletes 1 other image .*Otto.* deletes 4 other images", text_of(page)
    )
    assert " checked" not in page
    assert "with “Choose patient”." in text_of(console.page(f"/studies/{uid}"))
    assert "none of the choices" in console.press(uid, "choose", choice="keep")
    assert "removed 1 object." in console.press(uid, "choose", choice=choices(console, uid, "choose")[0])
    assert console.report(uid).patient_ids == (tiny.PATIENT["PatientID"],)


def test_a_choice_deletes_no_image_that_arrived_after_its_page_loaded(console):
    uid = situations.with_two_patients(console)
    fields = console.confirmation(uid, "choose") | {"choice": choices(console, uid, "choose")[0]}
    console.receive([tiny.dose_screen(uid, PatientID="THIRD", PatientName=HTML_NAME)])

    assert "Nothing was done" in console.user.post(f"/studies/{uid}/choose", data=fields).text
    assert len(console.report(uid).patient_ids) == 3
    assert "<img src=x" not in console.page(f"/studies/{uid}/choose")


@pytest.mark.slow
@pytest.mark.parametrize(("choice", "images"), [("keep", 18), ("remove", 0)])
def test_copied_images_are_shown_with_both_patients_and_can_stay_or_leave(make_console, choice, images):
    console = make_console()
    uid, other = situations.copied(console)

    assert re.search("Zoë.*Series 2 .*Otto", text_of(console.page(f"/studies/{uid}/choose")))
    assert other in [study for _, study, _ in console.audit("read")]
    console.press(uid, "choose", choice=choice)

    assert console.report(uid).state != "blocked"
    assert sum(series.images for series in console.report(uid).series) == images


@pytest.mark.slow
def test_a_delivery_can_be_cancelled_and_sent_to_another_peer(make_console):
    console = make_console(peers=situations.PEERS)
    uid = console.study()

    assert "withdrawal" not in console.page(f"/studies/{uid}/cancel")
    assert "Cancelled" in console.press(uid, "cancel", choice="pacs")
    assert choices(console, uid, "send") == ["pacs", "archive"]
    assert "primary" not in console.page(f"/studies/{uid}")
    assert "Nothing was done" in console.press(uid, "send", choice="scanner")
    assert "objects to be sent to archive" in console.press(uid, "send", choice="archive")
    assert console.deliver() == []
    assert console.deliver("archive")


def test_cancelling_a_withdrawal_warns_that_the_destination_still_shows_the_result(make_console):
    console = make_console()
    uid = situations.with_unsent_withdrawal(console)

    assert "pacs goes on showing a result that is no longer valid" in console.page(f"/studies/{uid}/cancel")


def test_an_upload_leaves_only_after_its_patient_and_destination_were_shown(make_console):
    console = make_console()
    uid = situations.uploaded(console)

    for action, destination in (("release", "They go to pacs"), ("send", "Destination pacs PACS at")):
        text = text_of(console.page(f"/studies/{uid}/{action}"))
        assert destination in text
        assert re.search("files results by patient ID.*Zoë ID SECRET-4711 · Born 1961-02-03", text)
    assert "results wait on the node" in console.page("/upload")
    assert console.due() == []


@pytest.mark.slow
def test_a_paused_node_says_so_on_every_page_until_it_is_resumed(make_console):
    console = make_console()
    console.site.data.pause_marker.touch()
    uid = console.study()
    assert console.deliver() == []
    console.review()

    for path in ("/", f"/studies/{uid}", "/upload", "/peers", "/models"):
        assert 'href="/resume"' in console.page(path)
    assert "paused" not in console.anonymous_client().get("/sign-in").text
    assert re.search("Stalled .* press “Resume”", text_of(console.page(f"/studies/{uid}")))
    assert [listed(console.find(state=state).text) for state in ("attention", "under-way")] == [[uid], []]
    assert "1 study will be sent" in console.page("/resume")

    assert "paused" not in console.user.post("/resume").text
    assert console.deliver()


@pytest.mark.slow
def test_a_rerun_is_not_called_a_change_and_a_cancelled_result_has_no_version(make_console):
    console = make_console()
    sent = console.study()
    console.deliver()
    unsent = console.study()

    for uid in (sent, unsent):
        assert "asked for a new version, which is not ready" in console.press(uid, "rerun")
        console.analyse()
        text = text_of(console.page(f"/studies/{uid}"))
        assert not re.search("has changed|None|declined", text)
    assert "Cancelled: do not use" in text
    assert [row["version"] for row in console.export()] == ["2", "2"]
