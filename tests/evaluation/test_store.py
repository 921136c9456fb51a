import subprocess
import sys
from pathlib import Path

import pytest

from analyzers.dicom.studies import Study
from analyzers.models.card import InputSpec
from analyzers.models.store import STARTERS, read_card
from analyzers.models.tasks import TASKS
from analyzers.protocol import Options
from node.config import chosen_models, load_config
from node.errors import ConfigError
from parenchyma.output_folder import StudyFolder
from parenchyma.training.model_folder import write_model
from sr_templates.types import Policy
from tests.evaluation.toys import FOREIGN_VALIDATION, edit_card, run, write_toy

CT = InputSpec(kind="ct", shape=(16, 16, 16))


def load(text):
    Path("site").mkdir(exist_ok=True)
    Path("site/node.yaml").write_text(f"ae_title: NODE\n{text}")
    return load_config("site/node.yaml")


def test_an_added_model_is_listed_and_shown_and_only_its_own_files_are_copied(model, store):
    (model / "patients.csv").touch()
    edit_card(model, basis="[/bold] and \x1b[2J")

    assert run("models", "add", model).exit_code == 0

    assert {path.name for path in store.rglob("*")} == {"toy", "card.json", "weights.safetensors"}
    listed = [line.split() for line in run("models", "list").output.splitlines()]
    assert ["toy", "copd", "research", "installed"] in listed
    assert any(line[1:] == ["cf_ild", "research", "starter", "yes"] for line in listed)
    shown = run("models", "show", "toy").output
    assert "[/bold] and  [2J" in shown
    assert read_card(model).checksum in shown


def test_an_imported_model_is_research_whatever_its_card_claims(model, store):
    edit_card(model, validation=FOREIGN_VALIDATION)
    assert "validated" not in run("models", "show", model).output.replace(str(model), "")
    assert "this site did not make" in run("models", "add", model).output
    assert read_card(store / "toy").evidence == "research"
    assert read_card(model).evidence == "validated"


@pytest.mark.parametrize(
    "name", ["toy", "TOY", "../out", "/tmp/out", "a/b", ".hidden", "", "off", "a\n", "starter"]
)
def test_a_name_that_is_taken_or_is_a_path_is_refused(model, store, name):
    run("models", "add", model)
    before = (store / "toy/card.json").read_bytes()
    name = read_card(STARTERS / "cf_ild").name if name == "starter" else name

    by_option = run("models", "add", model, "--name", name)
    edit_card(model, name=name, basis="Another.")

    assert by_option.exit_code == run("models", "add", model).exit_code == 2
    assert [path.name for path in store.iterdir()] == ["toy"]
    assert (store / "toy/card.json").read_bytes() == before


def test_weights_that_are_damaged_or_of_another_network_are_not_installed(model, store):
    write_model(model, read_card(model), {})
    assert "does not contain the weights of a cprm" in run("models", "add", model).output
    (model / "weights.safetensors").write_bytes(b"cut short")
    assert "does not match its card's checksum" in run("models", "add", model).output
    assert not store.exists()


def test_a_name_that_is_also_another_models_folder_is_refused_as_ambiguous(model):
    run("models", "add", model)
    write_model(model, read_card(model), {})
    assert "Write ./toy or" in run("models", "show", "toy").output
    assert f"In {model}" in run("models", "show", "./toy").output


def test_the_config_chooses_by_name_or_by_a_folder_beside_it_or_turns_a_task_off(model, store, tmp_path):
    run("models", "add", model)
    local = write_toy(tmp_path / "site/local", task="copd_ct", input=CT)
    config = load("models: {copd: toy, copd_ct: local, cf_ild: OFF}\nresearch_scores: [toy, local]")
    assert chosen_models(config) == {
        "copd": store / "toy",
        "cf_ild": None,
        "copd_ct": local,
        "emphysema_ct": None,
    }


def test_with_no_choice_a_task_takes_its_starter_or_else_the_one_installed_model(store):
    assert chosen_models(None).keys() == TASKS.keys()
    first = write_toy(store / "first", task="copd_ct", input=CT)
    started = load("")
    assert chosen_models(None) == chosen_models(started)
    assert (started.models.cf_ild, started.models.copd_ct) == (STARTERS / "cf_ild", first)

    second = write_toy(store / "second", task="copd_ct", input=CT)

    assert chosen_models(started)["copd_ct"] == first
    with pytest.raises(ConfigError, match="Several copd_ct models are installed: first, second"):
        load("")
    assert run("analyze", store, "--out", "out").exit_code == 2
    assert "Several copd_ct" in run("models", "list").output
    assert load("models: {copd_ct: second}").models.copd_ct == second
    (store / "site.yaml").write_text("models: {copd_ct: second}\nweb: {tokens: {admin: '${file:absent}'}}")
    assert run("models", "list", "--config", store / "site.yaml").exit_code == 0
    assert run("analyze", store, "--out", "out", "--config", store / "site.yaml").exit_code == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models:\n  copd: toi", "line 3: models.copd is 'toi'. No model is named 'toi'"),
        ("models:\n  cf_ild: ../toy", "line 3: models.cf_ild is '../toy'. The model toy is for copd."),
        ("models:\n  cf-ild: off", "line 3: models.cf-ild. There is no such key. Did you mean cf_ild?"),
        ("models:\n  copd:", "line 3: models.copd is ''. Give one model's name or folder, or off."),
        ("models:\n  copd: [a, b]", "line 3: models.copd. Give one model's"),
        ("models: toy", "line 2: models is 'toy'. Expected the keys cf_ild, copd, copd_ct, emphysema_ct."),
        ("models: {copd: ../foreign}", "claims a validation that"),
        ("models: {copd: ../damaged}", "does not match its card's checksum"),
        ("research_scores: [toi]", "line 2: research_scores. No model is named 'toi'. Use these names:"),
    ],
)
def test_a_wrong_choice_is_named_with_its_key_line_and_fix(model, text, message):
    write_toy(Path("foreign"), validation=FOREIGN_VALIDATION)
    (write_toy(Path("damaged")) / "weights.safetensors").write_bytes(b"")
    with pytest.raises(ConfigError) as error:
        load(text)
    assert message in str(error.value)


def test_choosing_models_imports_neither_torch_nor_the_hub():
    script = (
        "import sys; from node.config import chosen_models; assert chosen_models(None)['cf_ild'];"
        "assert not {'torch', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_analyze_does_not_resume_from_the_results_of_a_model_that_has_changed(model, tmp_path):
    (tmp_path / "empty.nii").touch()

    def folder():
        options = Options(models={"copd": model})
        return StudyFolder(Study.of_nifti("empty.nii"), tmp_path / "out", options, Policy())

    folder().save(record := folder().analyze())
    assert folder().current_record() == record

    edit_card(model, validation=FOREIGN_VALIDATION)

    assert folder().current_record() is None
