import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_curve

from analyzers.models.card import Counts
from analyzers.models.inference import load_model
from parenchyma.training import fitting
from parenchyma.training.batches import Batches
from parenchyma.training.fitting import read_checkpoint
from parenchyma.training.initial_weights import initial_weights
from parenchyma.training.labels import LabelsError, read_labels
from parenchyma.training.model_folder import trained_on
from parenchyma.training.recipe import TrainingError
from parenchyma.training.splits import split_warning
from parenchyma.training.trainer import Trainer
from tests.training.lesions import TINY, quick_recipe, write_cohort

pytestmark = pytest.mark.usefixtures("load_arrays")


@pytest.fixture
def rows(tmp_path):
    return read_labels(write_cohort(tmp_path / "cohort", (8, 8, 8), patients=10, cases_each=2))


def trainer(out, steps=2, source=None, **changes):
    return Trainer(quick_recipe(steps=steps, **TINY | changes), out, out.name, source)


def train_until_interrupted(run, rows, *at):
    def stop(part, done, total):
        if (part, done) == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replace(run, on_progress=stop).train(rows)


def patients(rows):
    return {row.patient for row in rows}


def test_no_fit_sees_a_test_patient_or_a_patient_of_its_own_fold(tmp_path, rows, monkeypatch):
    given = {}

    def recording_batches(cases, recipe, fold, device):
        given[fold] = patients(case.row for case in cases)
        return Batches(cases, recipe, fold, device)

    monkeypatch.setattr("parenchyma.training.trainer.Batches", recording_batches)
    card = trainer(tmp_path / "run", folds=3).train(rows)

    test, scored = read_labels(tmp_path / "run/test.csv"), read_labels(tmp_path / "run/out_of_fold.csv")
    assert sorted(row.paths for row in [*test, *scored]) == sorted(row.paths for row in rows)
    assert card.training.test_patients == Counts(positive=1, negative=1)
    assert not patients(test) & patients(scored)
    assert given[0] == patients(scored)
    for fold in (1, 2, 3):
        assert given[fold] == given[0] - patients(row for row in scored if row.extra["fold"] == str(fold))
    assert len({(row.patient, row.extra["fold"]) for row in scored}) == len(given[0])
    assert patients(trained_on(tmp_path / "run/model", rows)) == given[0]


def test_the_cutoff_is_youdens_on_the_out_of_fold_scores(tmp_path, rows):
    card = trainer(tmp_path / "run", calibrate=True).train(rows)

    scored = read_labels(tmp_path / "run/out_of_fold.csv")
    labels, scores = [row.label for row in scored], [float(row.extra["score"]) for row in scored]
    false_rate, true_rate, _ = roc_curve(labels, scores)
    called = Counter(label for label, score in zip(labels, scores, strict=True) if score >= card.cutoff)
    assert (called[True] - called[False]) / 8 == pytest.approx(max(true_rate - false_rate))


def test_the_models_folder_names_no_patient_and_no_file(tmp_path, rows):
    rows = [replace(row, extra={"accession": row.patient}) for row in rows]
    trainer(tmp_path / "run", only={"accession": sorted(patients(rows))}).train(rows)

    files = list((tmp_path / "run/model").iterdir())
    assert sorted(file.name for file in files) == ["card.json", "roster.json", "weights.safetensors"]
    for word in (b"MRN700", b"mrn700", b".npy", str(tmp_path).encode()):
        assert not any(word in file.read_bytes() for file in files)


@pytest.mark.parametrize("optimizer", ["adam", pytest.param("sgd", marks=pytest.mark.slow)])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, rows, monkeypatch, optimizer):
    stages = [
        {"trains": "head", "steps": 2, "learning_rate": 1e-3},
        {"steps": 4, "learning_rate": 1e-3, "schedule": "plateau"},
    ]
    settings = {"stages": stages, "optimizer": optimizer, "augmentation": {"rotation_deg": 10, "flip": True}}
    whole = trainer(tmp_path / "whole", **settings).train(rows)
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    run, steps = trainer(tmp_path / "broken", **settings), []
    train_until_interrupted(run, rows, "Training", 8)
    train_until_interrupted(run, rows, "Training", 17)

    resumed = replace(run, on_progress=lambda part, done, total: steps.append((part, done))).train(rows[::-1])

    assert [step for step in steps if step[0] != "Preprocessing"] == [("Training", 17), ("Training", 18)]
    assert (resumed.checksum, resumed.cutoff) == (whole.checksum, whole.cutoff)


def test_a_run_is_not_resumed_with_other_labels_nor_from_a_damaged_checkpoint(tmp_path, rows):
    run = trainer(tmp_path / "run")
    train_until_interrupted(run, rows, "Training", 3)

    with pytest.raises(TrainingError, match="unfinished run with other cases"):
        run.train([replace(row, label=not row.label) for row in rows])
    (tmp_path / "run/checkpoints/fold-1.safetensors").write_bytes(b"cut short")
    with pytest.raises(TrainingError, match=r"fold-1.safetensors is damaged"):
        run.train(rows)


def test_fine_tuning_keeps_frozen_layers_and_tests_on_patients_that_neither_model_saw(tmp_path, rows):
    first, second = tmp_path / "first/model", tmp_path / "second/model"
    source = trainer(first.parent, basis="Only phantoms.", caveats=["It is weak."]).train(rows)
    stages = [{"trains": "head", "steps": 2, "learning_rate": 1e-3}]

    card = trainer(second.parent, source=first, stages=stages, seed=5).train(rows[2:])

    before, after = (load_file(folder / "weights.safetensors") for folder in (first, second))
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"head"}
    assert card.caveats == ("It was fine-tuned from first, whose card says: “Only phantoms. It is weak.”",)
    assert source.checksum[:12] in card.training.started_from
    assert not trained_on(second, read_labels(second.parent / "test.csv"))
    assert trained_on(second, rows[:2]) == trained_on(first, rows[:2]) != []
    with pytest.raises(TrainingError, match="do not fit"):
        trainer(tmp_path / "third", source=first, input={"kind": "in_ex"}).train(rows)


def test_renewed_layers_start_from_random_weights_and_earlier_ones_from_the_source(tmp_path, rows):
    trainer(tmp_path / "first").train(rows)
    recipe, source = quick_recipe(**TINY, renew="8"), tmp_path / "first/model"

    features = initial_weights(recipe, source).network.features

    assert torch.equal(features[4].weight, load_model(source, "cpu").network.features[4].weight)
    assert torch.equal(features[8].weight, initial_weights(recipe, None).network.features[8].weight)


def test_an_averaged_model_is_the_mean_of_its_folds(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", lambda path: None)
    card = trainer(tmp_path / "run", final_model="average", half_precision=True).train(rows)

    folds = [read_checkpoint(tmp_path / f"run/checkpoints/fold-{fold}.safetensors") for fold in (1, 2)]
    one, two = (fold.network["features.0.weight"] for fold in folds)
    final = load_model(tmp_path / "run/model", "cpu").network.features[0].weight
    assert not torch.equal(one, two)
    assert torch.equal(final, ((one + two) / 2).half().float())
    assert "mean of the weights of the 2 folds" in card.training.final_model


def test_declined_cases_are_counted_by_class_and_listed(tmp_path, rows):
    for row in (rows[0], rows[2], rows[6], rows[10]):
        row.paths[0].write_text(f"unfit {row.line}")

    card = trainer(tmp_path / "run", test_share=0).train(rows)

    assert card.training.declined_cases == Counts(positive=3, negative=1)
    assert card.training.cases == Counts(positive=7, negative=9)
    reasons = [row.extra["reason"] for row in read_labels(tmp_path / "run/declined.csv")]
    assert reasons == ["The lungs are cut off."] * 4
    assert not (tmp_path / "run/test.csv").exists()


def test_one_image_under_two_patients_is_refused(tmp_path, rows):
    shutil.copyfile(rows[0].paths[0], rows[5].paths[0])

    with pytest.raises(LabelsError, match="Line 7 is a copy of the images on line 2"):
        trainer(tmp_path / "run").train(rows)


def test_only_changed_files_are_preprocessed_again(tmp_path, rows):
    replace(trainer(tmp_path / "first"), cache=tmp_path / "cache").train(rows)
    rows[0].paths[0].write_text("unfit now")
    written = {file: file.stat().st_ino for file in (tmp_path / "cache").iterdir()}

    card = replace(trainer(tmp_path / "second"), cache=tmp_path / "cache").train(rows)

    assert card.training.declined_cases == Counts(positive=0, negative=1)
    assert all(file.stat().st_ino == inode for file, inode in written.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"folds": 5}, "5 folds need 5 patients of each class, and 4 with"),
        ({"only": {"view": ["PA"]}}, "column 'view'"),
        ({"stages": [{"trains": "neck", "steps": 1, "learning_rate": 1}]}, "'neck', which is not one of"),
    ],
)
def test_mistakes_are_found_before_any_preprocessing(tmp_path, rows, changes, message):
    with pytest.raises(TrainingError, match=message):
        trainer(tmp_path / "run", **changes).train(rows)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("positives", "share", "ending"),
    [
        (250, 0.2, None),
        (150, 0.2, "30 with the finding and 80 without. To validate, start again with --test-share 0.35 "),
        (60, 0.2, "12 with the finding and 80 without. To validate, you will need other patients."),
    ],
)
def test_a_split_that_cannot_validate_gets_a_share_that_can(rows, positives, share, ending):
    many = [replace(rows[0], patient=str(n), label=n < positives) for n in range(positives + 400)]
    warning = split_warning(many, many, quick_recipe(test_share=share), ())
    assert ending in warning if ending else not warning


@pytest.mark.slow
def test_declined_test_patients_are_warned_of_before_training(tmp_path, rows, monkeypatch):
    monkeypatch.setattr("parenchyma.training.splits.MIN_VALIDATION_PATIENTS", 1)
    warnings = []
    train_until_interrupted(replace(trainer(tmp_path / "a"), on_warning=warnings.append), rows, "Training", 1)
    assert warnings == []
    for row in read_labels(tmp_path / "a/test.csv"):
        row.paths[0].write_text("unfit")

    train_until_interrupted(replace(trainer(tmp_path / "b"), on_warning=warnings.append), rows, "Training", 1)

    assert "there are 0 with the finding and 0 without" in warnings[-1]
