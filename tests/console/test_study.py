import html
import re
from datetime import timedelta
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.uid import KeyObjectSelectionDocumentStorage, SegmentationStorage, generate_uid
from sqlalchemy import update

from analyzers.protocol import installed_analyzers
from node.config.sections import viewer_link
from node.errors import ConfigError
from node.ledger.tables import ResultRow
from tests.console.harness import SCORED, ConsoleHarness, text_of
from tests.node import tiny
from tests.peers import Receiver, free_port, wait_for


def report_images(console, uid):
    urls = re.findall(r'<img src="(/studies/.*?)"', console.page(f"/studies/{uid}"))
    return [np.asarray(Image.open(BytesIO(console.user.get(url).content))) for url in urls]


def test_a_study_shows_its_numbers_series_deliveries_and_timeline_and_is_audited_once(console):
    uid = console.study(lambda uid: [*tiny.make_pair(uid), tiny.dose_screen(uid)])
    sent = console.deliver()

    text = text_of(console.page(f"/studies/{uid}"))
    console.page(f"/studies/{uid}")

    for shown in (
        "Müller, Zoë ID SECRET-4711",
        "A tiny result.",
        "Region Mean density HU Both lungs −900",
        "Warning Made in process",
        "Used by tiny_pair as expiration",
        "Passed over:",
        f"pacs {len(sent)} objects sent",
        "tiny_pair: done. Version 1",
    ):
        assert shown in text
    assert [read for read in console.audit("read") if read[1] == uid] == [("admin", uid, "In the console")]


def test_the_images_equal_those_sent_and_a_held_back_score_is_shown_as_research(
    make_console,
):
    console = make_console(analyzers=SCORED)
    uid = console.study()
    report, validated = [
        one.pixel_array for one in console.deliver() if one.get("BurnedInAnnotation") == "YES"
    ]

    shown, text = report_images(console, uid), text_of(console.page(f"/studies/{uid}"))

    assert len(shown) == 3
    assert np.array_equal(shown[0], report)
    assert np.array_equal(shown[2], validated)
    assert "Tiny score Research 0.62 of 1 Other score Validated 0.62 positive" in text
    assert "2 objects held back" in text


def test_an_invalid_result_is_marked_on_the_page_and_in_its_images(console):
    uid = console.study()
    console.deliver()
    (before,) = report_images(console, uid)

    console.receive(tiny.make_series(uid, 4, slices=1))
    assert "Unconfirmed: do not use this result" in console.page(f"/studies/{uid}")
    console.press(uid, "retract")

    assert re.search("No valid result .*Retracted: do not use", text_of(console.page(f"/studies/{uid}")))
    (after,) = report_images(console, uid)
    band, rest = np.split(after, [len(after) - len(before)])
    assert band[0, 0, 0] > 4 * int(band[0, 0, 1])
    assert (rest == rest[..., :1]).all()


@pytest.mark.slow
def test_a_result_with_no_legend_is_labelled_with_its_keys(make_console):
    console = make_console(analyzers=SCORED)
    uid = console.study()
    console.do(lambda ledger: ledger.execute(update(ResultRow).values(legend={})))

    assert re.search("mean_hu −900.00 .*tiny Research 0.625", text_of(console.page(f"/studies/{uid}")))
    assert "mean_hu" in console.page("/")


def test_a_blocked_study_names_both_patients_and_cannot_be_sent_or_rerun(console):
    uid = console.study()
    console.receive(tiny.make_series(uid, 4, slices=1, PatientID="OTHER", PatientName="Other^Otto"))

    for path in (f"/studies/{uid}", "/"):
        assert re.search("Müller, Zoë.*Other, Otto.*Blocked", text_of(console.page(path)))
    assert "do not use this result" in console.page(f"/studies/{uid}")
    assert console.buttons(uid) == ["choose", "retract"]


@pytest.mark.slow
def test_each_button_is_shown_only_where_it_applies(make_console):
    console = make_console(analyzers=SCORED, delivery="hold")
    uid, ignored = console.study(), generate_uid()
    console.receive([tiny.dose_screen(ignored)])
    assert (console.buttons(ignored), console.buttons(uid)) == (
        [],
        ["release", "send", "cancel", "rerun", "retract"],
    )

    console.press(uid, "release")
    console.deliver()
    assert console.buttons(uid) == ["rerun", "retract"]

    console.reload(research_scores=True)
    assert console.buttons(uid) == ["release-research", "send", "rerun", "retract"]
    assert "Released 2 objects of research scores." in console.press(uid, "release-research")
    assert len(console.deliver()) == 2

    console.press(uid, "retract")
    assert console.buttons(uid) == ["rerun"]
    console.press(uid, "rerun")
    assert "rerun" not in console.buttons(uid)


def test_a_destination_that_is_down_shows_on_the_worklist_and_its_study_can_be_resent(make_console):
    console = make_console(pacs_port=free_port())
    uid = console.study()
    assert "resend" not in console.buttons(uid)

    console.delivery_worker.deliver_next()
    console.now += timedelta(minutes=20)

    assert re.search(r"pacs is \d+ min behind", console.page("/"))
    assert "unsent objects to be tried again" in console.user.post(f"/studies/{uid}/resend").text


@pytest.mark.slow
def test_a_failed_study_can_be_analysed_again(make_console, monkeypatch):
    console = make_console()
    uid = console.study(SeriesDescription="raise")
    monkeypatch.setenv("TINY_IS_MENDED", "1")

    console.press(uid, "analyse")
    console.analyse()

    assert console.versions(uid) == [("tiny_pair", 1, "current")]


def test_a_confirmation_does_not_release_a_result_that_was_made_after_it(make_console):
    console, uid = make_console(delivery="hold"), generate_uid()
    console.analyse(tiny.make_series(uid))
    confirmation = console.confirmation(uid, "release")
    console.analyse(tiny.make_series(uid, 3, hu=-700))

    for fields in (confirmation, {}):
        assert "Nothing was done" in console.user.post(f"/studies/{uid}/release", data=fields).text
    assert console.due() == []


def test_a_study_links_to_the_viewer_with_its_values_escaped(make_console):
    console = make_console(
        web={"viewer_url": "https://viewer.invalid/v?study={study_uid}&acc={accession_number}"}
    )
    uid, bare = generate_uid(), generate_uid()
    console.receive(
        [tiny.dose_screen(uid, AccessionNumber='A 1&b="/#'), tiny.dose_screen(bare, AccessionNumber="")]
    )

    (link,) = re.findall(r'id="viewer" class="button" href="(.*?)"', console.page(f"/studies/{uid}"))

    assert html.unescape(link) == f"https://viewer.invalid/v?study={uid}&acc=A%201%26b%3D%22%2F%23"
    assert "viewer.invalid" not in console.page(f"/studies/{bare}")
    assert viewer_link("http://v.invalid/{study_uid}", "1.2", "") == "http://v.invalid/1.2"


@pytest.mark.parametrize(
    ("template", "advice"),
    [
        ("javascript:alert(1)//{study_uid}", "http or https"),
        ("https://{accession_number}.invalid/", "fixed host"),
        ("https://ann:secret@viewer.invalid/{study_uid}", "no credentials"),
        ("https://viewer.invalid/", "Put in"),
        ("https://viewer.invalid/{study_uid}/{patient_id}", "nothing else"),
    ],
)
def test_a_viewer_url_that_cannot_work_is_refused(tmp_path, template, advice):
    with pytest.raises(ConfigError, match=advice) as refusal:
        ConsoleHarness(tmp_path, web={"viewer_url": template})
    assert "secret" not in str(refusal.value)


def test_an_echo_says_what_a_peer_accepts_or_why_it_cannot_be_used(make_console):
    def echo():
        return text_of(console.user.post("/peers/echo", data={"peer": "pacs"}).text)

    with Receiver(free_port(), refuse=[SegmentationStorage]) as pacs:
        console = make_console(pacs_port=pacs.port)
        classes = "Accepts Comprehensive SR Storage Refuses Segmentation Storage"
        assert re.search(f"Answers, with a warning .* refuses some of the results. {classes}", echo())

    assert "Cannot be used" in echo()
    assert console.user.post("/peers/echo", data={"peer": "other"}).status_code == 404


def test_the_models_page_gives_each_card_and_whether_it_is_in_service(make_console):
    text = text_of(make_console(analyzers=installed_analyzers(), models={"cf_ild": "off"}).page("/models"))

    assert re.search(
        r"COPD score \S+ Research Starter In service Its scores are shown here, and not sent", text
    )
    assert re.search(r"CF-ILD score \S+ Research Starter Not in use .* Trained on .* SHA-256 \w{64}", text)


def test_the_models_page_says_which_model_failed_validation(make_console, starter_failure):
    text = text_of(make_console(analyzers=installed_analyzers()).page("/models"))

    assert text.count(starter_failure) == 1
    assert re.search(f"cf-ild-starter (?:(?!SHA-256).)* Validation {starter_failure}", text)


def test_an_uploaded_rejection_note_is_not_reported_as_stored(console):
    uid, title = generate_uid(), Dataset()
    title.CodeValue, title.CodingSchemeDesignator = "113001", "DCM"
    note = tiny.dose_screen(
        uid, SOPClassUID=KeyObjectSelectionDocumentStorage, ConceptNameCodeSequence=[title]
    )

    image, refused = (
        console.user.post("/upload", content=tiny.as_bytes(one)).json()[0]
        for one in (tiny.dose_screen(uid), note)
    )

    assert image["url"] == f"/studies/{uid}"
    assert "rejection note" in refused["refusal"]


def test_an_interrupted_upload_stores_nothing(make_console):
    console = make_console()
    file, ((name, key),) = tiny.as_bytes(tiny.dose_screen(generate_uid())), console.user.cookies.items()
    head = (
        f"POST /upload HTTP/1.1\r\nHost: 127.0.0.1:{console.port}\r\nOrigin: {console.origin}\r\n"
        f"Cookie: {name}={key}\r\nContent-Length: {len(file) + 1}\r\n\r\n"
    )
    with console.connect() as caller:
        caller.sendall(head.encode() + file)
        wait_for(console.stored_files)

    wait_for(lambda: not console.stored_files())
    assert console.audit("sent") == []
