import html
import re
from io import BytesIO
from zipfile import ZipFile

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import event, update

from node.ledger import search_index
from node.ledger.tables import StudyRow
from node.web.console import export
from tests.console.harness import FORMULA_NAME, SCORED, ConsoleHarness, listed, text_of
from tests.console.situations import with_two_patients
from tests.filled_ledger import LAST_DAY, fill, identity
from tests.node import tiny

STUDIES = 120
ALL = [identity(number) for number in range(STUDIES)]
KNOWN = ALL[60]
FAMILY, GIVEN = KNOWN["PatientName"].split("^")


@pytest.fixture(scope="module")
def filled_console(tmp_path_factory):
    with ConsoleHarness(tmp_path_factory.mktemp("filled")) as console:
        fill(console.ledger, STUDIES)
        yield console


def every_page(console, page):
    uids = listed(page)
    while older := re.search(r'id="older" class="button" href="(.*?)"', page):
        uids += listed(page := console.page(html.unescape(older[1])))
    return uids


@pytest.mark.parametrize(
    "text",
    [
        *(KNOWN[key] for key in ("StudyInstanceUID", "PatientName", "PatientID")),
        f" {KNOWN['AccessionNumber'][:11].lower()} ",
        f"{FAMILY.upper()}, {GIVEN[:5]}",
        f"{GIVEN} {FAMILY}",
        f"*{GIVEN}",
    ],
)
def test_a_study_is_found_by_what_a_person_would_type(filled_console, text):
    assert listed(filled_console.find(text).text) == [KNOWN["StudyInstanceUID"]]


NAMES = {
    "García López^María José": ["garcia", "lopez", "Garcia Lopez, Maria", "maria jose garcia", "*arcia*"],
    "Mu\u0308ller^Zoe\u0308": ["muller", "Müller, Zoë", "zoe muller"],
    "Yamada^Tarou=山田^太郎=やまだ^たろう": [
        "山田",
        "山田太郎",
        "山田 太郎",
        "やまだ",
        "Yamada^Tarou=山田^太郎",
    ],
    "王^小東": ["王小東", "王", "*東"],
    "O’Brien^Seán": ["O'Brien", "obrien, sean"],
    "Søndergaard-Weiß^Łukasz": ["sondergaard weiss", "weiss, lukasz"],
    "Smith^Tom": ["Smith, T", "smith t", "T. Smith"],
    "Smith^Sarah": ["Smith, S", "smith s"],
    "Lee^Ann": ["Lee, Ann", "ann lee"],
    "Lee^Joanne": ["Lee, J"],
}


@pytest.mark.slow
@pytest.mark.parametrize("few", [0, 500])
def test_a_name_is_found_however_it_is_spelt_and_by_the_start_of_its_given_name(
    make_console, monkeypatch, few
):
    monkeypatch.setattr(search_index, "MAX_INDEXED_MATCHES", few)
    console, uids = make_console(), {name: generate_uid() for name in NAMES}
    for name, uid in uids.items():
        console.receive([tiny.dose_screen(uid, PatientName=name, SpecificCharacterSet="ISO_IR 192")])

    found = {text: listed(console.find(text).text) for texts in NAMES.values() for text in texts}

    assert found == {text: [uids[name]] for name, texts in NAMES.items() for text in texts}


def test_a_corrected_study_is_found_by_its_new_details_alone(make_console):
    console, uid = make_console(), generate_uid()
    console.receive(images := tiny.make_series(uid, slices=1, PatientID="Old1", AccessionNumber="First"))
    console.receive(
        tiny.changed(images, PatientID="AbC123", PatientName="Other^Otto", AccessionNumber="Next")
    )

    texts = ["abc123", "other", "nEXT", "old1", "müller", "first", "c123"]
    assert [text for text in texts if listed(console.find(text).text)] == texts[:3]


@pytest.mark.parametrize("text", ["%", "'", "_", "[a-z]", "^", "' OR 1=1 --", "a\0b", "z" * 3000])
def test_odd_text_finds_nothing(filled_console, text):
    assert "No study matches" in filled_console.find(text).text


@pytest.mark.parametrize("few", [0, 500])
def test_a_common_name_gives_the_newest_first_by_index_and_by_scan(filled_console, monkeypatch, few):
    monkeypatch.setattr(search_index, "MAX_INDEXED_MATCHES", few)
    wanted = [tags["StudyInstanceUID"] for tags in ALL if tags["PatientName"].startswith("Müller")]

    assert len(wanted) > 5
    assert every_page(filled_console, filled_console.find("MÜL").text) == wanted


def test_a_search_leaves_no_trace_in_a_url_or_the_audit_trail_and_ends_with_its_session(filled_console):
    response = filled_console.find(KNOWN["PatientID"])
    other = filled_console.signed_in()

    assert (
        KNOWN["PatientID"]
        not in f"{response.url} {re.findall('href=.*', response.text)} {filled_console.audit('searched')}"
    )
    assert filled_console.audit("searched")
    assert other.get(response.url).url.query == b""


def test_paging_gives_each_study_once_even_if_they_came_together_and_more_arrive(make_console):
    console = make_console()
    fill(console.ledger, 60)
    console.do(lambda ledger: ledger.execute(update(StudyRow).values(last_received_at=LAST_DAY)))
    first = console.page("/?state=done")

    console.study()
    console.deliver()

    assert every_page(console, first) == [tags["StudyInstanceUID"] for tags in ALL[:60]]


@pytest.mark.parametrize("query", ["state=lost", "before=1", f"before={'9' * 20}-1"])
def test_a_malformed_link_gets_an_error_page(filled_console, query):
    assert filled_console.user.get(f"/?{query}").status_code == 400


def test_the_filters_and_the_health_figures_show_what_needs_attention(make_console):
    console = make_console(delivery="hold")
    assert "No study has arrived yet" in console.page("/")
    held, settling = console.study(), generate_uid()
    console.receive(tiny.make_series(settling, slices=1))

    shown = {
        state: listed(console.find(state=state).text) for state in ("attention", "under-way", "held", "done")
    }
    console.review()

    assert shown == {"attention": [held], "under-way": [settling], "held": [held], "done": []}
    assert re.search("Needs attention 1 .* Under way 1 .* Accepting images", text_of(console.page("/")))
    console.reload(limits={"reserve_mb": 2**40})
    assert "images are refused" in console.page("/")


@pytest.mark.slow
def test_the_worklist_takes_the_database_no_more_steps_as_the_ledger_grows(tmp_path):
    def steps_with(studies):
        (tmp_path / str(studies)).mkdir()
        with ConsoleHarness(tmp_path / str(studies)) as console:
            fill(console.ledger, studies)
            steps = []
            with console.ledger.read() as ledger:
                engine = ledger.get_bind()
            event.listen(engine, "checkout", lambda sqlite, *_: sqlite.set_progress_handler(count(steps), 10))
            for text, state in [("", ""), ("", "attention"), ("", "done"), (KNOWN["PatientID"], "done")]:
                console.find(text, state)
            return len(steps)

    def count(steps):
        return lambda: steps.append(None)

    assert steps_with(1000) < 1.1 * steps_with(100)


def test_the_export_keeps_a_formula_as_text_and_a_negative_number_as_a_number(make_console):
    console = make_console(analyzers=SCORED)
    uid = console.study(PatientName=FORMULA_NAME, PatientID="-2+3", AccessionNumber="@A1")

    (row,) = console.export()

    assert (row["patient_name"], row["patient_id"]) == (f"'{FORMULA_NAME}", "'-2+3")
    assert (row["accession_number"], row["study"], row["study_date"]) == ("'@A1", uid, "2024-01-02")
    assert (row["mean_hu"], row["tiny_score"], row["tiny_evidence"]) == ("-900.0", "0.625", "research")
    assert console.audit("exported") == [("admin", None, "1 study, of every study")]


def test_the_export_includes_every_study_that_matches_the_filter(filled_console, monkeypatch):
    monkeypatch.setattr(export, "STUDIES_PER_BATCH", 7)
    müllers = [tags["PatientName"] for tags in ALL if tags["PatientName"].startswith("Müller")]

    assert [row["study"] for row in filled_console.export()] == [tags["StudyInstanceUID"] for tags in ALL]
    assert [row["patient_name"] for row in filled_console.export(text="müller")] == müllers
    assert filled_console.export(state="attention") == []


def test_an_invalid_result_is_in_neither_the_list_nor_the_export(make_console):
    console = make_console()
    uid = console.study()
    assert ("−900" in console.page("/"), len(console.export())) == (True, 1)

    console.receive(tiny.make_series(uid, 4, slices=1))

    (row,) = console.export()
    assert ("−900" in console.page("/"), row["state"], "mean_hu" in row) == (False, "settling", False)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["results", "studies"])
def test_a_study_without_a_result_is_exported_with_its_state_and_reason(make_console, table):
    console = make_console(analyzers=(tiny.TinyPair(),))
    uids = [console.study(), console.study(SeriesDescription="raise")]
    uids.append(console.study(tiny.make_series))
    uids.append(with_two_patients(console))

    rows = console.export(table=table)[::-1]

    assert [row["study"] for row in rows] == uids
    assert [(row["state"], row.get("outcome") or row["status"], bool(row["reason"])) for row in rows] == [
        ("sending", "done", False),
        ("failed", "failed", True),
        ("declined", "declined", True),
        ("blocked", "not analysed", True),
    ]
    assert rows[-1]["patient_id"].endswith(" or OTHER")


def test_a_workbook_keeps_ids_and_formulas_as_text_and_figures_as_numbers(make_console):
    console = make_console()
    console.study(PatientName="{=1+1}", PatientID="00012345", AccessionNumber="12E3")
    console.study(PatientName="<r></r></is></c><c><f>1+1</f></c><c><is><r></r>")

    with ZipFile(BytesIO(console.user.post("/export", data={"table": "workbook"}).content)) as workbook:
        results, studies = (workbook.read(f"xl/worksheets/sheet{n}.xml").decode() for n in (1, 2))

    for sheet in (results, studies):
        assert {"00012345", "12E3", "{=1+1}"} <= set(re.findall('t="inlineStr"><is><t>(.*?)<', sheet))
    assert "<v>-900</v>" in results
    assert "<f>" not in results + studies


def test_a_score_that_is_held_back_needs_no_attention(make_console):
    console = make_console(analyzers=(tiny.TinyScoreAlone(),))
    console.study()

    assert listed(console.find(state="attention").text) == []
    assert re.search("Needs attention 0 .* Done .* Research held back", text_of(console.page("/")))
