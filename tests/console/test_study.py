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

from node.config.sections import viewer_link
from node.errors import ConfigError
from node.ledger.tables import ResultRow
from tests.console.desk import SCORED, Desk, text_of
from tests.node import tiny
from tests.peers import Receiver, free_port, wait_for


def pictures(desk, uid):
    urls = re.findall(r'<img src="(/studies/.*?)"', desk.page(f"/studies/{uid}"))
    return [np.asarray(Image.open(BytesIO(desk.user.get(url).content))) for url in urls]


def test_a_study_shows_its_numbers_series_deliveries_and_timeline_and_is_audited_once(desk):
    uid = desk.study(lambda uid: [*tiny.make_pair(uid), tiny.dose_screen(uid)])
    sent = desk.deliver()

    text = text_of(desk.page(f"/studies/{uid}"))
    desk.page(f"/studies/{uid}")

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
    assert [read for read in desk.audit("read") if read[1] == uid] == [("admin", uid, "In the console")]


def test_the_pictures_are_the_pages_that_the_pacs_gets_and_a_held_back_score_is_shown_as_research(make_desk):
    desk = make_desk(analyzers=SCORED)
    uid = desk.study()
    report, validated = [one.pixel_array for one in desk.deliver() if one.get("BurnedInAnnotation") == "YES"]

    shown, text = pictures(desk, uid), text_of(desk.page(f"/studies/{uid}"))

    assert len(shown) == 3
    assert np.array_equal(shown[0], report)
    assert np.array_equal(shown[2], validated)
    assert "Tiny score Research 0.62 of 1 Other score Validated 0.62 positive" in text
    assert "2 objects held back" in text


def test_a_result_that_no_longer_stands_is_marked_on_the_page_and_in_its_pictures(desk):
    uid = desk.study()
    desk.deliver()
    (before,) = pictures(desk, uid)

    desk.receive(tiny.make_series(uid, 4, slices=1))
    assert "Unconfirmed: do not use this result" in desk.page(f"/studies/{uid}")
    desk.press(uid, "retract")

    assert re.search("No result stands .*Retracted: do not use", text_of(desk.page(f"/studies/{uid}")))
    (after,) = pictures(desk, uid)
    band, rest = np.split(after, [len(after) - len(before)])
    assert band[0, 0, 0] > 4 * int(band[0, 0, 1])
    assert (rest == rest[..., :1]).all()


@pytest.mark.slow
def test_a_result_of_an_older_ledger_is_shown_by_its_keys(make_desk):
    desk = make_desk(analyzers=SCORED)
    uid = desk.study()
    desk.do(lambda ledger: ledger.execute(update(ResultRow).values(legend=None)))

    assert re.search("mean_hu −900.00 .*tiny Research 0.625", text_of(desk.page(f"/studies/{uid}")))
    assert "mean_hu" in desk.page("/")


def test_a_blocked_study_names_both_patients_and_can_only_be_retracted(desk):
    uid = desk.study()
    desk.receive(tiny.make_series(uid, 4, slices=1, PatientID="OTHER", PatientName="Other^Otto"))

    for path in (f"/studies/{uid}", "/"):
        assert re.search("Müller, Zoë.*Other, Otto.*Blocked", text_of(desk.page(path)))
    assert "do not use this result" in desk.page(f"/studies/{uid}")
    assert desk.buttons(uid) == ["retract"]


@pytest.mark.slow
def test_each_button_is_shown_only_where_it_applies(make_desk):
    desk = make_desk(analyzers=SCORED, delivery="hold")
    uid, ignored = desk.study(), generate_uid()
    desk.receive([tiny.dose_screen(ignored)])
    assert (desk.buttons(ignored), desk.buttons(uid)) == ([], ["release", "rerun", "retract"])

    desk.press(uid, "release")
    desk.deliver()
    assert desk.buttons(uid) == ["rerun", "retract"]

    desk.reload(research_scores=True)
    assert desk.buttons(uid) == ["release-research", "rerun", "retract"]
    assert "Released 2 objects of research scores." in desk.press(uid, "release-research")
    assert len(desk.deliver()) == 2

    desk.press(uid, "retract")
    assert desk.buttons(uid) == ["rerun"]
    desk.press(uid, "rerun")
    assert "rerun" not in desk.buttons(uid)


def test_a_destination_that_is_down_shows_in_the_glance_and_its_study_can_be_resent(make_desk):
    desk = make_desk(pacs_port=free_port())
    uid = desk.study()
    assert "resend" not in desk.buttons(uid)

    desk.courier.deliver_next()
    desk.now += timedelta(minutes=20)

    assert re.search(r"pacs is \d+ min behind", desk.page("/"))
    assert "unsent objects will be tried again" in desk.user.post(f"/studies/{uid}/resend").text


@pytest.mark.slow
def test_a_failed_study_can_be_analysed_again(make_desk, monkeypatch):
    desk = make_desk()
    uid = desk.study(SeriesDescription="raise")
    monkeypatch.setenv("TINY_IS_MENDED", "1")

    desk.press(uid, "analyse")
    desk.analyse()

    assert desk.versions(uid) == [("tiny_pair", 1, "current")]


def test_a_confirmation_does_not_release_what_came_after_it(make_desk):
    desk, uid = make_desk(delivery="hold"), generate_uid()
    desk.analyse(tiny.make_series(uid))
    confirmation = desk.confirmation(uid, "release")
    desk.analyse(tiny.make_series(uid, 3, hu=-700))

    for fields in (confirmation, {}):
        assert "Nothing was done" in desk.user.post(f"/studies/{uid}/release", data=fields).text
    assert desk.due() == []


def test_a_study_links_to_the_viewer_with_its_values_escaped(make_desk):
    desk = make_desk(web={"viewer_url": "https://viewer.invalid/v?study={study_uid}&acc={accession_number}"})
    uid, bare = generate_uid(), generate_uid()
    desk.receive(
        [tiny.dose_screen(uid, AccessionNumber='A 1&b="/#'), tiny.dose_screen(bare, AccessionNumber="")]
    )

    (link,) = re.findall(r'id="viewer" class="button" href="(.*?)"', desk.page(f"/studies/{uid}"))

    assert html.unescape(link) == f"https://viewer.invalid/v?study={uid}&acc=A%201%26b%3D%22%2F%23"
    assert "viewer.invalid" not in desk.page(f"/studies/{bare}")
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
        Desk(tmp_path, web={"viewer_url": template})
    assert "secret" not in str(refusal.value)


def test_an_echo_says_what_a_peer_accepts_or_why_it_cannot_be_used(make_desk):
    def echo():
        return text_of(desk.user.post("/peers/echo", data={"peer": "pacs"}).text)

    with Receiver(free_port(), refuse=[SegmentationStorage]) as pacs:
        desk = make_desk(pacs_port=pacs.port)
        assert re.search("Answers .* Accepts Comprehensive SR Storage Refuses Segmentation Storage", echo())

    assert "Cannot be used" in echo()
    assert desk.user.post("/peers/echo", data={"peer": "other"}).status_code == 404


def test_the_models_page_gives_each_card_and_whether_it_is_in_service(make_desk):
    text = text_of(make_desk(models={"cf_ild": "off"}).page("/models"))

    assert re.search(
        r"COPD score \S+ Research Starter In service Its scores are shown here, and not sent", text
    )
    assert re.search(
        r"CF-ILD score \S+ Research Starter Not in service .* Trained on .* SHA-256 \w{64}", text
    )


def test_an_uploaded_rejection_note_is_not_reported_as_stored(desk):
    uid, title = generate_uid(), Dataset()
    title.CodeValue, title.CodingSchemeDesignator = "113001", "DCM"
    note = tiny.dose_screen(
        uid, SOPClassUID=KeyObjectSelectionDocumentStorage, ConceptNameCodeSequence=[title]
    )

    image, refused = (
        desk.user.post("/upload", content=tiny.as_bytes(one)).json() for one in (tiny.dose_screen(uid), note)
    )

    assert image["url"] == f"/studies/{uid}"
    assert "rejection note" in refused["refusal"]


def test_an_upload_that_breaks_off_stores_nothing(make_desk):
    desk = make_desk()
    file, ((name, key),) = tiny.as_bytes(tiny.dose_screen(generate_uid())), desk.user.cookies.items()
    head = (
        f"POST /upload HTTP/1.1\r\nHost: 127.0.0.1:{desk.port}\r\nOrigin: {desk.origin}\r\n"
        f"Cookie: {name}={key}\r\nContent-Length: {len(file) + 1}\r\n\r\n"
    )
    with desk.connect() as caller:
        caller.sendall(head.encode() + file)
        wait_for(desk.stored_files)

    wait_for(lambda: not desk.stored_files())
    assert desk.audit("sent") == []
