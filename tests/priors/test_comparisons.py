"""A study's comparison is made, replaced and withdrawn as its patient's results change."""

import pytest
from sqlalchemy import event

from analyzers import follow_up
from node.delivery import comparing, notice_worker
from node.ledger import admin_actions, comparisons, results
from node.ledger.tables import ObjectRow, ResultRow
from node.retention import delete_study, preview_deletion
from tests.filled_ledger import fill
from tests.identity.steps import RIGHT, free, pages, with_new_uids
from tests.node import tiny
from tests.notices.harness import NoticeHarness, moved, withdrawn_by
from tests.priors.visits import Scan, comparisons_of, is_comparison, review, settle

pytestmark = pytest.mark.slow


@pytest.fixture
def harness(make_harness):
    return make_harness(analyzers=tiny.ANALYZERS)  # they give no scores, which are slow to render


@pytest.fixture
def prior():
    return Scan(2020)


@pytest.fixture
def later():
    return Scan(2024)


@pytest.fixture
def compared(harness, prior, later):
    assert settle(harness, prior, later) == {later.uid: prior.date}
    return harness


def sent_comparisons(harness, destination="pacs"):
    return [each for each in harness.received[destination].values() if is_comparison(each)]


def served_by_dicomweb(harness):
    with harness.ledger.read() as ledger:
        objects = ledger.query(ObjectRow).join(ObjectRow.result).join(ResultRow.study)
        return objects.filter(results.may_be_shown(harness.config), ResultRow.is_comparison).count()


def timeline(harness, scan):
    return " ".join(each.message for each in harness.report(scan.uid).events)


@pytest.mark.parametrize("order", [1, -1], ids=["prior first", "prior last"])
def test_two_visits_give_one_comparison_even_after_the_first_is_freed(harness, prior, later, order):
    first, second = [prior, later][::order]
    settle(harness, first)
    free(harness, first.uid)

    assert settle(harness, second) == {later.uid: prior.date}
    assert sorted(each.Modality for each in sent_comparisons(harness)) == ["OT", "SR"]
    assert {str(each.PatientName) for each in sent_comparisons(harness)} == {tiny.PATIENT["PatientName"]}
    assert set(harness.stored_states().values()) == {"done"}
    assert f"since the CT of {prior.date}" in " ".join(harness.studies("show", later.uid).output.split())
    free(harness, later.uid)
    assert all(result.folder is None for result in harness.report(later.uid).results)


def test_a_middle_visit_that_arrives_last_becomes_the_prior(harness):
    first, middle, last = (Scan(year) for year in (2020, 2022, 2024))

    assert settle(harness, first, last, middle) == {middle.uid: first.date, last.uid: middle.date}
    assert not pages(harness.received["pacs"].values())
    assert len(comparisons_of(harness, middle)) == 1
    assert len(comparisons_of(harness, last)) == 2


def test_visits_that_arrive_together_give_no_comparison_that_is_soon_replaced(harness, prior, later):
    middle = Scan(2022)
    harness.receive([*later.images, *prior.images, *middle.images])
    while assignment := harness.claim():
        harness.finish(assignment)
        review(harness)
        harness.send()

    assert [each.version for scan in (middle, later) for each in comparisons_of(harness, scan)] == [1, 1]


def retract(harness, scan):
    harness.act(admin_actions.retract, scan.uid)


def reject_images(harness, scan):
    harness.receive([tiny.rejection_note(scan.images)])


def reject_result(harness, scan):
    sent = (each for each in harness.received["pacs"].values() if each.StudyInstanceUID == scan.uid)
    harness.receive([tiny.rejection_note([each for each in sent if not is_comparison(each)][:1])])


def move(harness, scan):
    harness.receive(moved(scan.images))


def merge(harness, scan):
    harness.receive(tiny.changed(scan.images, **RIGHT))


def delete(harness, scan):
    delete_study(harness.site, scan.uid, "admin", force=True)


def copy_to_another_patient(harness, scan):
    harness.analyse(with_new_uids(scan.images, **RIGHT))


@pytest.mark.parametrize("end", [reject_images, move, merge, copy_to_another_patient])
def test_a_comparison_is_withdrawn_when_its_prior_is_no_longer_valid(compared, prior, later, end):
    end(compared, prior)

    assert served_by_dicomweb(compared) == 0
    assert settle(compared) == {}
    (page,) = [
        each for each in pages(compared.received["pacs"].values()) if each.StudyInstanceUID == later.uid
    ]
    assert withdrawn_by(page) == {each.SeriesInstanceUID for each in sent_comparisons(compared)}
    assert compared.report(later.uid).state == "done"


@pytest.mark.parametrize("end", [reject_result, move])
def test_a_comparison_is_withdrawn_with_its_own_studys_result(compared, later, end):
    end(compared, later)
    assert settle(compared) == {}


@pytest.mark.parametrize("end", [retract, copy_to_another_patient])
def test_an_unsent_comparison_stops_with_its_prior_before_any_review(harness, prior, later, end):
    settle(harness, prior)
    harness.analyse(later.images)
    review(harness)
    assert comparisons_of(harness, later)

    end(harness, prior)

    assert harness.send()
    assert settle(harness) == {}
    assert not sent_comparisons(harness)


@pytest.mark.parametrize("end", [retract, delete])
def test_a_chart_loses_a_visit_that_is_taken_back_although_it_is_not_the_prior(compared, prior, later, end):
    settle(compared, last := Scan(2026))

    end(compared, prior)

    assert settle(compared) == {last.uid: later.date}
    assert [(each.version, each.state) for each in comparisons_of(compared, last)] == [
        (1, "replaced"),
        (2, "current"),
    ]


@pytest.mark.parametrize("which", ["prior", "later"])
def test_a_new_version_of_either_result_replaces_the_comparison(compared, prior, later, which, request):
    compared.act(admin_actions.reanalyse, request.getfixturevalue(which).uid, rerun=True)
    review(compared)

    assert settle(compared) == {later.uid: prior.date}
    first, second = (each for each in sent_comparisons(compared) if each.Modality == "SR")
    (predecessor,) = second.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert predecessor.SeriesInstanceUID == first.SeriesInstanceUID
    assert not pages(compared.received["pacs"].values())


@pytest.mark.parametrize("which", ["prior", "later"])
def test_a_resend_of_either_study_makes_nothing_new(compared, prior, later, which, request):
    scan, count = request.getfixturevalue(which), len(compared.received["pacs"])
    free(compared, scan.uid)
    compared.receive(scan.images)
    review(compared)

    assert settle(compared) == {later.uid: prior.date}
    assert len(compared.received["pacs"]) == count
    assert comparisons_of(compared, later)[0].is_valid


def test_a_merge_of_two_patients_compares_their_studies(harness, prior):
    later = Scan(2024, **RIGHT)
    assert settle(harness, prior, later) == {}
    merge(harness, prior)
    assert settle(harness) == {later.uid: prior.date}


def test_a_waiting_withdrawal_is_dropped_when_the_prior_is_unblocked(compared, prior, later):
    copy_to_another_patient(compared, prior)
    review(compared)
    assert compared.report(later.uid).notices

    compared.act(admin_actions.decide_on_copies, prior.uid, belong_here=True)
    compared.finish(compared.claim())
    review(compared)

    assert settle(compared) == {later.uid: prior.date}
    assert not pages(compared.received["pacs"].values())


def test_a_comparison_that_the_pacs_rejects_is_made_again_only_after_a_rerun(compared, prior, later):
    compared.receive([tiny.rejection_note(sent_comparisons(compared)[:1])])
    settle(compared, oldest := Scan(2018))
    assert [each.state for each in comparisons_of(compared, later)] == ["retracted"]

    compared.act(admin_actions.reanalyse, later.uid, rerun=True)
    settle(compared)

    assert [each.state for each in comparisons_of(compared, later)] == ["replaced", "current"]
    assert len(comparisons_of(compared, prior)) == 1 + len(comparisons_of(compared, oldest))


def test_another_person_under_the_id_is_declined_without_a_page(make_harness):
    harness, later = make_harness(notify_declined=True), Scan(2024, PatientBirthDate="19600101")

    assert settle(harness, Scan(2020, PatientBirthDate="19500101"), later) == {}
    (declined,) = comparisons_of(harness, later)
    assert "another person" in declined.reason
    assert (harness.report(later.uid).state, harness.report(later.uid).notices) == ("done", ())


def test_an_id_links_nothing_once_too_many_studies_share_it(compared, monkeypatch):
    monkeypatch.setattr(comparisons, "MAX_STUDIES_PER_ID", 2)
    assert settle(compared, Scan(2026)) == {}


def test_a_held_comparison_is_shown_and_goes_out_once_both_studies_are_released(make_harness, prior, later):
    harness = make_harness(delivery="hold")
    assert settle(harness, prior, later) == {}
    assert comparisons_of(harness, later)[0].measurements

    assert harness.studies("release", "--all").exit_code == 0

    assert settle(harness) == {later.uid: prior.date}


def test_releasing_only_the_later_study_sends_no_figure_of_the_held_prior(make_harness, prior, later):
    harness = make_harness(delivery="hold")
    settle(harness, prior, later)

    harness.act(admin_actions.release, later.uid)

    assert harness.send()
    assert served_by_dicomweb(harness) == 0
    assert settle(harness) == {}
    assert harness.stored_states() == {prior.uid: "held", later.uid: "done"}
    assert comparisons.HELD_IS_LEFT_OUT in timeline(harness, later)

    harness.act(admin_actions.release, prior.uid)
    assert settle(harness) == {}
    assert harness.stored_states() == {prior.uid: "done", later.uid: "held"}
    harness.act(admin_actions.release, later.uid)
    assert settle(harness) == {later.uid: prior.date}


def test_a_comparison_for_a_study_that_has_grown_old_is_held(harness, prior, later):
    settle(harness, later)
    harness.analyse(prior.images)
    harness.reload(hold_older_than_days=30)

    assert settle(harness) == {}
    assert harness.report(later.uid).state == "held"


def test_a_comparison_goes_only_where_the_rules_of_all_its_visits_send(make_harness):
    rules = [
        {"name": "trial", "match": {"StudyDescription": "Trial"}, "send_to": ["archive"]},
        {"name": "rest", "send_to": ["pacs", "archive"]},
    ]
    harness, prior, later = make_harness(rules=rules), Scan(2020), Scan(2024)
    assert settle(harness, prior, later) == {later.uid: prior.date}

    assert settle(harness, Scan(2022, StudyDescription="Trial")) == {}

    assert [len(sent_comparisons(harness, each)) for each in ("pacs", "archive")] == [2, 6]
    assert "No comparison goes to pacs" in timeline(harness, later)


def test_a_deleted_prior_leaves_none_of_its_figures_on_the_disk(compared, prior, later):
    figure = repr(comparisons_of(compared, later)[0].measurements["whole_lung"]["prior_perc15_hu"]).encode()
    folder, data_dir = comparisons_of(compared, later)[0].folder, compared.config.data_dir
    compared.act(admin_actions.reanalyse, later.uid, rerun=True)
    settle(compared)

    def files_with_traces():
        files = (path for path in data_dir.rglob("*") if path.is_file())
        return [
            f.name for f in files if any(each in f.read_bytes() for each in (figure, prior.date.encode()))
        ]

    assert len(files_with_traces()) >= 3
    assert any("comparisons" in line for line in preview_deletion(compared.site, prior.uid).consequences)

    delete_study(compared.site, prior.uid, "admin")

    assert files_with_traces() == []
    assert not (data_dir / folder).exists()
    assert settle(compared) == {}


def test_a_prior_that_is_retracted_during_the_rendering_leaves_no_comparison(
    harness, prior, later, monkeypatch
):
    def make_and_retract(*arguments):
        made = comparing.make_comparison(*arguments)
        retract(harness, prior)
        return made

    monkeypatch.setattr(notice_worker, "make_comparison", make_and_retract)

    assert settle(harness, prior, later) == {}
    assert comparisons_of(harness, later) == []
    recorded = harness.do(lambda ledger: ledger.query(ObjectRow).count())
    assert len(list(harness.config.data_dir.glob("results/**/*.dcm"))) == recorded


def test_a_node_that_dies_before_it_records_a_comparison_makes_it_once(harness, prior, later, monkeypatch):
    def die(*arguments):
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(comparisons, "record", die)
        with pytest.raises(SystemExit):
            settle(harness, later, prior)
    harness.site.sweep()

    assert settle(harness) == {later.uid: prior.date}
    assert len(sent_comparisons(harness)) == 2


def test_a_fault_in_the_comparison_needs_attention_and_a_retry_ends_it(harness, prior, later, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(follow_up, "compare", lambda own, others: 1 / (own[0].study_uid != later.uid) and None)
        assert settle(harness, prior, later) == {}
    assert harness.stored_states() == {prior.uid: "done", later.uid: "failed"}

    assert harness.act(admin_actions.reanalyse, later.uid, rerun=False)

    assert settle(harness) == {later.uid: prior.date}


@pytest.mark.parametrize("patient_id", ["P1", "SHARED"])
def test_finding_a_prior_takes_the_database_no_more_steps_as_the_ledger_grows(
    tmp_path, blank_pages, patient_id
):
    def steps_with(studies):
        (folder := tmp_path / str(studies)).mkdir()
        harness, steps = NoticeHarness(folder), []
        fill(harness.ledger, studies, shared_id="SHARED")
        for year in (2020, 2030):
            harness.analyse(Scan(year, PatientID=patient_id).images)

        def count_steps(sqlite, *_):
            sqlite.set_progress_handler(lambda: steps.append(None), 10)

        event.listen(harness.ledger.database.reader, "checkout", count_steps)
        review(harness)
        harness.ledger.close()
        return len(steps)

    assert steps_with(1000) < 1.1 * steps_with(250)
