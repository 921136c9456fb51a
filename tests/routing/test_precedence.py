"""Which rule a study follows, what its analyzers may measure, and where the results go."""

from datetime import date, timedelta

import pytest
from pydicom.uid import DigitalXRayImageStorageForPresentation, SegmentationStorage

from analyzers.dicom.studies import find_studies
from analyzers.pipeline import analyze
from analyzers.protocol import Options, installed_analyzers
from node.config import load_config
from node.errors import ConfigError
from node.routing.router import plan_study, priority_of, route_of, why_not_routed
from tests.node import tiny
from tests.node.bench import run
from tests.peers import LOOPBACK, write_config

PEERS = {name: {"ae_title": name.upper(), "host": LOOPBACK, "port": 1} for name in ("pacs", "research")}
INSPIRATION, EXPIRATION = {"SeriesDescription": "insp"}, {"SeriesDescription": "exp"}
CT = {"copd_prm", "lung_density", "lung_volumes"}


def ct(number, **attributes):
    return tiny.make_series("1.2.3", number, slices=2, **attributes)


def pair(**attributes):
    return ct(2, **INSPIRATION, **attributes) + ct(3, **EXPIRATION, **attributes)


def radiograph(**attributes):
    return ct(8, SOPClassUID=DigitalXRayImageStorageForPresentation, Modality="DX", **attributes)[:1]


def seg():
    return ct(9, SOPClassUID=SegmentationStorage, Modality="SEG", SeriesDescription="lobes")[:1]


@pytest.fixture
def load(tmp_path):
    return lambda *rules, **settings: load_config(
        write_config(tmp_path, 1, peers=PEERS, rules=rules, **settings)
    )


@pytest.fixture
def planned(tmp_path_factory, load):
    def planned(images, *rules, **settings):
        folder = tmp_path_factory.mktemp("study")
        for image in images:
            (folder / image.SOPInstanceUID).write_bytes(tiny.as_bytes(image))
        return plan_for(folder, load(*rules, **settings))

    return planned


def plan_for(folder, config):
    (study,) = find_studies([folder])
    return plan_study(config, installed_analyzers(), study, {each.path: "PACS" for each in study.instances})


def rules_followed(plan):
    return {analyzer: route.rule for analyzer, route in plan.routes.items()}


def test_the_first_rule_that_matches_decides_and_inherits_the_top_level_settings(planned):
    rules = [
        {"name": "ward", "match": {"calling_ae_title": "WARD"}},
        {"name": "trial", "analyzers": ["lung_density"], "send_to": ["research"], "research_scores": False},
        {"name": "rest"},
    ]
    plan = planned(pair(), *rules, research_scores=True, delivery="hold", notify_declined=True)
    assert rules_followed(plan) == {"lung_density": "trial"}
    route = plan.routes["lung_density"]
    assert (route.send_to, route.research_scores) == (("research",), False)
    assert (route.hold, route.notify_declined) == (True, True)


def test_a_rule_that_matches_one_phase_gets_the_whole_pair(planned):
    plan = planned(pair(), {"name": "a", "match": EXPIRATION})
    assert (plan.routes.keys(), len(plan.study.instances), plan.passed_over) == (CT, 4, {})


def test_a_pair_whose_phases_match_two_rules_follows_the_earlier_one(planned):
    plan = planned(pair(), {"name": "a", "match": EXPIRATION}, {"name": "b", "match": INSPIRATION})
    assert (rules_followed(plan), len(plan.study.instances)) == (dict.fromkeys(CT, "a"), 4)


def test_the_radiograph_and_the_ct_of_one_study_each_follow_their_own_rule(planned):
    rules = [{"name": "x-ray", "analyzers": ["cf_ild"]}, {"name": "ct", "analyzers": ["copd_prm"]}]
    assert rules_followed(planned(pair() + radiograph(), *rules)) == {"cf_ild": "x-ray", "copd_prm": "ct"}


@pytest.mark.parametrize(
    "rules",
    [
        [{"name": "a", "exclude": {"InstanceNumber": 77}}, {"name": "lower"}],
        [{"name": "a", "match": INSPIRATION, "exclude": {"KVP": 80, "InstanceNumber": 77}}],
        [{"name": "stop", "match": {"InstanceNumber": 77}, "analyzers": []}, {"name": "a"}],
    ],
)
def test_one_excluded_slice_excludes_its_whole_series_and_no_other(planned, rules):
    images = pair()
    images[-1].InstanceNumber = 77
    plan = planned(images, *rules)
    assert rules_followed(plan) == dict.fromkeys(CT, "a")
    assert {each.series_uid for each in plan.study.instances} == {images[0].SeriesInstanceUID}
    assert len(plan.study.excluded) == 2
    assert list(plan.passed_over) == [images[-1].SeriesInstanceUID]


def test_a_later_rule_with_no_analyzers_excludes_nothing(planned):
    plan = planned(pair(), {"name": "a", "match": INSPIRATION}, {"name": "stop", "analyzers": []})
    assert (plan.routes.keys(), plan.study.excluded) == (CT, ())


def test_a_radiograph_is_excluded_by_itself(planned):
    frontal, lateral = (radiograph(ViewPosition=view, SeriesInstanceUID="1.9")[0] for view in ("PA", "LL"))
    plan = planned([frontal, lateral], {"name": "a", "exclude": {"ViewPosition": "LL"}})
    assert [each.sop_instance_uid for each in plan.study.instances] == [frontal.SOPInstanceUID]
    assert plan.passed_over == {lateral.SOPInstanceUID: 'Rule "a" excludes it: ViewPosition is "LL".'}


def test_a_lobe_seg_is_used_with_its_scan_but_never_selects_a_study(planned):
    assert planned(pair() + seg(), {"name": "a", "match": {"Modality": "CT"}}).study.excluded == ()
    assert planned(pair() + seg(), {"name": "a", "exclude": {"Modality": "CT"}}).routes == {}
    without = planned(
        pair() + seg(), {"name": "a", "analyzers": ["copd_prm"], "exclude": {"Modality": "SEG"}}
    )
    assert [each.modality for each in without.study.excluded] == ["SEG"]


def test_no_explanation_identifies_the_patient(planned):
    lines = {"PatientID": "other", "PatientName": "other", "PatientAge": "1Y", "AccessionNumber": "other"}
    rules = [{"name": keyword, "match": {keyword: value}} for keyword, value in lines.items()]
    plan = planned(ct(2, PatientAge="045Y", AccessionNumber="A1"), *rules)
    assert (plan.routes, plan.reason) == ({}, "No routing rule selects it for analysis.")
    assert list(plan.passed_over.values()) == [
        " ".join(f'Rule "{keyword}" does not match it: {keyword} has another value.' for keyword in lines)
    ]


@pytest.mark.parametrize(("age_days", "is_held"), [(0, False), (29, False), (31, True), (None, True)])
def test_an_old_or_undated_study_is_held(planned, age_days, is_held):
    images = pair(StudyDate="" if age_days is None else f"{date.today() - timedelta(age_days):%Y%m%d}")
    for rules in ([], [{"name": "a"}]):
        route = planned(images, *rules, hold_older_than_days=30).routes["copd_prm"]
        assert (route.hold, bool(route.hold_reason)) == (is_held, is_held)
    exempt = {"name": "a", "hold_older_than_days": "never"}
    assert not planned(images, exempt, hold_older_than_days=30).routes["copd_prm"].hold


def test_a_removed_rule_allows_no_research_score(load):
    config = load({"name": "a"}, research_scores=True)
    assert route_of(config, "a").may_send("model")
    gone = route_of(config, "b")
    assert (gone.may_send("model"), gone.may_send(None), gone.send_to) == (False, True, ())


def test_without_rules_no_header_is_read_at_intake(load):
    assert priority_of(load(), ["copd_prm"], lambda: pytest.fail("read"), "PACS") == 0


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            {"analyzers": ["copd_pmr"]},
            "rules[2].analyzers. No analyzer is named 'copd_pmr'. Did you mean copd_prm?",
        ),
        ({"analyzers": "copd_prm"}, "rules[2].analyzers is 'copd_prm'. Expected all, or a list"),
        ({"send_to": ["reserch"]}, "rules[2].send_to. No peer is named 'reserch'. Did you mean research?"),
        (
            {"research_scores": ["copd_starter"]},
            "No model is named 'copd_starter'. Did you mean copd-starter?",
        ),
        ({"name": "a"}, "rules[2].name is 'a'. An earlier rule has that name."),
        ({"excludes": {}}, "rules[2].excludes. There is no such key. Did you mean exclude?"),
        ({"Modality": "CT"}, "rules[2].Modality. There is no such key. The keys here are"),
        ({"priority": "high"}, "rules[2].priority is 'high'. Expected a whole number from -1000 to 1000."),
        ({"hold_older_than_days": "30d"}, "is '30d'. Expected a whole number of days, or never."),
        ({"match": None}, "Expected DICOM keywords and their values"),
    ],
)
def test_a_misspelt_rule_is_refused_with_a_suggestion(load, rule, message):
    with pytest.raises(ConfigError) as error:
        load({"name": "a"}, {"name": "b"} | rule)
    assert message in str(error.value)


def test_the_node_analyses_by_priority_and_ignores_what_no_rule_selects(make_bench):
    rules = [
        {"name": "urgent", "match": {"StudyDescription": "urgent"}, "priority": 5, "delivery": "hold"},
        {"name": "chest", "match": {"StudyDescription": "chest"}},
    ]
    bench = make_bench(rules=rules)
    for number, description in enumerate(("head", "chest", "urgent")):
        bench.receive(tiny.make_pair(f"1.{number}", StudyDescription=description))
    for expected in ("1.2", "1.1"):
        assignment = bench.claim()
        assert assignment.study_uid == expected
        bench.finish(assignment)
    assert bench.claim() is None
    assert {each.StudyInstanceUID for each in bench.deliver()} == {"1.1"}
    assert [bench.report(f"1.{number}").state for number in range(3)] == ["ignored", "done", "held"]
    shown = run("studies", "show", "1.0", "--config", bench.config_file).output
    assert 'Rule "chest" does not match it: StudyDescription is "head".' in shown


def test_new_rules_apply_to_an_old_study_on_retry_and_withdraw_nothing(make_bench, uid):
    nothing = [{"name": "none", "match": {"Modality": "MR"}}]
    make_bench(rules=nothing).receive(tiny.make_pair(uid))

    bench = make_bench(rules=[{"name": "all"}])
    assert bench.claim() is None
    assert run("studies", "retry", uid, "--config", bench.config_file).exit_code == 0
    bench.analyse()
    assert bench.deliver()

    bench = make_bench(rules=nothing)
    bench.analyse(tiny.make_series(uid, 4))
    assert (bench.versions(uid), bench.deliver()) == ([("tiny_pair", 1, "current")], [])


def test_an_unselected_image_is_explained_from_the_current_config(load, tmp_path):
    (tmp_path / "image").write_bytes(tiny.as_bytes(ct(2)[0]))

    def why(rule):
        return why_not_routed(load({"name": "a"} | rule), CT, tmp_path / "image", "PACS")

    assert (
        why({"match": {"calling_ae_title": "CT1"}})
        == 'Rule "a" does not match it: calling_ae_title is "PACS".'
    )
    assert why({"analyzers": ["cf_ild"]}) == "No rule names an analyzer for images of this kind."
    assert "`parenchyma studies retry`" in why({})


@pytest.mark.slow
@pytest.mark.parametrize("excluded", ["inspiration", "expiration"])
def test_an_excluded_phase_is_never_measured_and_the_other_is_not_mistaken_for_it(
    load, phantom_folder, excluded
):
    (phase,) = find_studies([phantom_folder / excluded])
    rule = {"name": "a", "exclude": {"SeriesInstanceUID": phase.instances[0].series_uid}}
    plan = plan_for(phantom_folder, load(rule))
    analyzers = [analyzer for analyzer in installed_analyzers() if analyzer.name in plan.routes]
    paired, single, *volumes = analyze(plan.study, Options(device="cpu"), analyzers=analyzers).results

    assert paired.status == "declined"
    assert "routing rules exclude" in paired.reason
    if excluded == "inspiration":
        assert (single.status, single.reason) == ("declined", paired.reason)
        assert [(result.status, result.reason) for result in volumes] == [("declined", paired.reason)]
    else:
        assert single.inputs["inspiration"].uid != phase.instances[0].series_uid
        assert "Inspiration assumed." not in single.findings.notes
