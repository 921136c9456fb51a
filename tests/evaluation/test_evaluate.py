import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from analyzers.models.card import InputSpec
from analyzers.models.inference import load_model
from analyzers.models.store import read_card
from node.config import Config
from parenchyma.evaluation.summary import Prediction
from parenchyma.training.labels import read_labels
from parenchyma.training.model_folder import roster_entry, write_roster
from tests.evaluation.toys import FOREIGN_VALIDATION, edit_card, run, two_classes, write_cohort, write_toy

pytestmark = pytest.mark.usefixtures("toy_cases")


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("parenchyma.training.auc.RESAMPLES", 200)


def figures():
    return json.loads(Path("evaluation/figures.json").read_text())


def predictions():
    return list(csv.DictReader(Path("evaluation/predictions.csv").read_text("utf-8-sig").splitlines()))


def mark_as_trained_here(model, cutoff=0.5):
    training = two_classes("training", 2, 2, 1)
    write_roster(model, [roster_entry(read_labels(training))])
    edit_card(model, cutoff=cutoff)
    return training


class ReportPage(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path("evaluation/report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_the_terminal_the_report_and_the_json_give_the_known_metrics(model):
    mark_as_trained_here(model)
    logits = [3, 2.5, 2, 1, -1.5, None, None, 1.5, -1, -2, -2.5, -3, None]
    labels = write_cohort("test", logits, [1] * 7 + [0] * 6, Sex=list("FFMMMFFMMFFFF"))

    result, found = run("evaluate", model, labels, "--by", "SEX"), figures()

    assert result.exit_code == 0
    assert found["auc"]["value"] == pytest.approx(22 / 25)
    assert found["cutoff"] == {"value": 0.5, "chosen_by": "training"}
    assert found["decisions"]["sensitivity"]["value"] == found["decisions"]["specificity"]["value"] == 0.8
    assert found["declined_cases"] == found["refusals"][0]["cases"] == {"present": 2, "absent": 1}
    assert {group["name"]: group["auc"]["value"] for group in found["groups"]["sex"]} == {"F": 1, "M": 0.5}
    assert found["baseline"]["gain"]["value"] == pytest.approx(0.88 - found["baseline"]["auc"]["value"])
    assert float(predictions()[3]["score"]) == pytest.approx(0.7311, abs=1e-3)
    for shown in (result.output, ReportPage().text):
        assert all(text in shown for text in ("0.880", "80.0 %", "Baseline", "By sex", "The lungs are cut"))
        assert all(text in shown for text in ("NPV", "in these cases, 50.0 %", "30.8 %", "97.3 %"))  # at 10 %
        assert "MRN" not in shown


def test_user_text_is_escaped_and_the_report_is_self_contained(model):
    hostile = ["<script>x()</script>", "[/bold][red]", "<img src=x> {{7*7}} \x1b[2J"]
    edit_card(model, basis="<iframe src=x></iframe>")
    labels = two_classes("test", 3, 3, 1, **{"<b>[/i]": hostile * 2})

    result, page = run("evaluate", model, labels, "--by", "<b>[/i]"), ReportPage()

    assert all(text in page.text for text in [*hostile, "<iframe", "By <b>[/i]"])
    assert "polyline" in page.tags
    assert not page.tags & {"script", "img", "iframe", "b", "link"}
    assert not page.attributes & {"src", "href"}
    assert "[/bold][red]" in result.output
    assert "\x1b" not in result.output


def test_a_patient_or_a_file_that_the_model_trained_on_is_refused_even_once_it_is_installed(model):
    training = mark_as_trained_here(model)
    labels = two_classes("test", 2, 2, 1, patients=["a", "mrn-TRAINING-0", "b", "c"])
    shutil.copy(training.parent / "1", labels.parent / "3")
    run("models", "add", model, "--name", "installed")

    result = run("evaluate", "installed", labels)

    assert result.exit_code == 2
    assert "trained on 2 of these patients" in result.output
    assert "Remove lines 3, 5" in result.output
    assert not Path("evaluation").exists()


@pytest.mark.parametrize(
    ("logits", "labels", "more", "code", "message"),
    [
        ([1, 2], [1, 1], [], 2, "Every label is 1"),
        ([1, 2], [1, 0], ["--by", "site"], 2, "no column 'site' to group by"),
        ([None, 2], [1, 0], [], 3, "Every case with the label 1 was declined (line 2)"),
        ([1, 2], [1, 0], ["--validate"], 1, "too few patients to choose a cut-off"),
    ],
)
def test_a_cohort_that_cannot_be_evaluated_gets_an_explanation(model, logits, labels, more, code, message):
    result = run("evaluate", model, write_cohort("test", logits, labels), *more)
    assert result.exit_code == code
    assert message in result.output


def test_a_copy_of_a_case_under_another_name_is_refused(model):
    labels = two_classes("test", 2, 2, 1)
    shutil.copy("test/0", "test/1")
    assert "Line 3 is a copy of the images on line 2" in run("evaluate", model, labels).output


def test_a_validated_cutoff_is_never_measured_on_the_patients_used_to_choose_it(model):
    labels = two_classes("test", 50, 50, 2.5)
    mark_as_trained_here(model, cutoff=None)

    result, first = run("evaluate", model, labels, "--validate"), figures()

    validation = read_card(model).validation
    independent = [float(r["score"]) for r in predictions() if (r["label"], r["chose_cutoff"]) == ("1", "0")]
    assert (result.exit_code, first["evidence"], len(independent)) == (0, "validated", 34)
    assert validation.sensitivity_pct == pytest.approx(
        100 * sum(s >= validation.cutoff for s in independent) / 34
    )
    assert (validation.attested_unseen, validation.unchecked_pictures) == (False, 0)
    assert "MRN" not in (model / "card.json").read_text()
    assert load_model(model, "cpu").as_score(0.99, None).verdict.is_present
    assert Config(models={"copd": model}).models.copd == model

    assert "a validated copd model" in run("models", "add", model, "--name", "kept").output
    assert run("evaluate", "kept", labels).exit_code == 0
    assert figures()["cutoff"] == {"value": validation.cutoff, "chosen_by": "validation"}
    assert figures()["decisions"] == first["decisions"]


@pytest.mark.slow
def test_meeting_the_criteria_changes_nothing_without_validate(model):
    mark_as_trained_here(model)
    result = run("evaluate", model, two_classes("test", 50, 50, 3))
    assert "Meets the criteria" in result.output
    assert read_card(model).validation is None


@pytest.mark.parametrize(
    ("present", "separation", "more", "why"),
    [
        (49, 4, [], "there are 49 with the finding and 50 without"),
        (50, 1.25, [], "must lie wholly above 0.75, and it begins at 0.733"),  # 0.7329
        (50, 4, ["--force"], "does not allow --force"),
        (50, 4, [], "No roster shows that these patients are new"),
    ],
)
def test_a_failed_validation_says_why_and_leaves_the_card_unchanged(model, present, separation, more, why):
    before = (model / "card.json").read_bytes()

    result = run("evaluate", model, two_classes("test", present, 50, separation), "--validate", *more)

    assert result.exit_code == 1
    assert figures()["auc"]["value"] > 0.75
    assert why in result.output
    assert why in ReportPage().text
    assert (model / "card.json").read_bytes() == before
    assert why in load_model(model, "cpu").as_score(0.5, None).caveats[0]
    assert ("cannot validate" in result.output.partition("Scoring:")[0]) == (present < 50)


@pytest.mark.slow
def test_a_failed_validation_is_stated_for_every_copy_until_one_succeeds(model):
    mark_as_trained_here(model)
    weak = two_classes("weak", 6, 6, 0)
    before = load_model(model, "cpu").as_score(0.5, None)
    run("evaluate", model, weak)
    assert "failed validation" not in run("models", "show", model).output

    run("evaluate", model, weak, "--validate")

    after = load_model(model, "cpu").as_score(0.5, None)
    assert (before.has_failed_validation, after.has_failed_validation) == (False, True)
    assert f"AUC {figures()['auc']['value']:.3f}" in after.caveats[0]
    for command in (
        ["models", "add", model, "--name", "copy"],
        ["models", "show", "copy"],
        ["evaluate", "copy", weak],
    ):
        assert "This model failed validation at this site" in run(*command).output
    assert "research (failed its latest validation)" in run("models", "list").output
    assert run("evaluate", "copy", two_classes("test", 50, 50, 4), "--validate").exit_code == 0
    assert not load_model(model, "cpu").as_score(0.5, None).has_failed_validation


def test_many_cases_of_few_patients_do_not_validate(model):
    labels = two_classes("test", 50, 50, 4, patients=[f"p{index // 2}" for index in range(100)])
    assert "there are 25 with the finding" in run("evaluate", model, labels, "--validate").output


@pytest.mark.slow
def test_a_cutoff_that_classifies_everyone_as_negative_must_be_replaced(model):
    mark_as_trained_here(model, cutoff=0.9999)
    labels = two_classes("test", 50, 50, 4)

    assert "Choose another with --new-cutoff" in run("evaluate", model, labels, "--validate").output
    assert run("evaluate", model, labels, "--validate", "--new-cutoff").exit_code == 0
    assert 0.2 < read_card(model).validation.cutoff < 0.8


def test_a_starter_is_validated_as_a_copy(tmp_path, monkeypatch, store):
    monkeypatch.setattr("analyzers.models.store.STARTERS", tmp_path / "starters")
    starter = write_toy(tmp_path / "starters/copd", name="first")
    before, labels = {path: path.read_bytes() for path in starter.iterdir()}, two_classes("test", 50, 50, 4)

    outputs = [run("evaluate", choice, labels, "--validate").output for choice in ("first", starter)]

    assert "a validated copy is installed as first-validated." in outputs[0]
    assert 'models: {copd: "first-validated-2"}' in outputs[1]
    assert read_card(store / "first-validated").evidence == "validated"
    assert {path: path.read_bytes() for path in starter.iterdir()} == before
    assert run("evaluate", "first-validated", labels, "--validate").exit_code == 0


def test_attest_unseen_validates_a_model_without_a_roster_and_its_card_says_so(model):
    result = run("evaluate", model, two_classes("test", 50, 50, 4), "--validate", "--attest-unseen")

    assert result.exit_code == 0
    assert read_card(model).validation.attested_unseen
    assert "This site stated that the model was not trained" in run("models", "show", model).output


def renamed_case(labels, name):
    (labels.parent / "0").rename(labels.parent / name)
    labels.write_text(labels.read_text().replace("\n0,", f"\n{name},"))
    return labels


def test_one_precomputed_response_map_prevents_validation(model):
    mark_as_trained_here(model)

    result = run("evaluate", model, renamed_case(two_classes("test", 50, 50, 4), "map.nii.gz"), "--validate")

    assert result.exit_code == 1
    assert "include precomputed response maps (1)" in ReportPage().text
    assert read_card(model).validation is None


def test_a_validation_says_how_many_of_its_cases_were_unchecked_pictures(tmp_path, monkeypatch):
    spec = InputSpec(kind="radiograph", shape=(64, 64), accepted_views=("PA",))
    model = write_toy(tmp_path / "toy")
    edit_card(model, task="cf_ild", input=spec.model_dump())
    mark_as_trained_here(model)
    labels = renamed_case(two_classes("test", 50, 50, 4), "chest.PNG")
    scored = [Prediction(row, 0.1 + 0.8 * row.label) for row in read_labels(labels)]
    monkeypatch.setattr("parenchyma.evaluation.run.predict_cases", lambda *_: scored)

    assert run("evaluate", model, labels, "--validate").exit_code == 0

    assert read_card(model).validation.unchecked_pictures == figures()["unchecked_pictures"] == 1
    assert "include unchecked picture files (1)" in ReportPage().text
    assert "1 validation cases were unchecked" in run("models", "show", model).output


def test_a_foreign_card_copied_over_a_loaded_model_gives_no_finding(model):
    load_model(model, "cpu")
    edit_card(model, validation=FOREIGN_VALIDATION)

    score = load_model(model, "cpu").as_score(0.99, None)

    assert (score.evidence, score.verdict) == ("research", None)


def test_another_sites_validation_is_ignored(model):
    edit_card(model, validation=FOREIGN_VALIDATION)
    result = run("evaluate", model, two_classes("test", 5, 5, 2))
    assert (figures()["evidence"], figures()["cutoff"]["chosen_by"]) == ("research", "this_cohort")
    assert "came without a roster" in result.output
