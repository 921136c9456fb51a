"""A whole training run: preprocess, split, cross-validate, then make the final model and its card."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from analyzers.devices import choose_device
from analyzers.models.card import Card, Training
from analyzers.models.store import CARD, read_card
from analyzers.networks.classifiers import Classifier
from analyzers.output import write_atomically
from analyzers.protocol import Options
from parenchyma.training import splits
from parenchyma.training.auc import Numbers, ScoredCases, auc, auc_figure, youden_cutoff
from parenchyma.training.batches import Batches
from parenchyma.training.fitting import average_checkpoints, fit, freeze_before, recompute_batch_norms
from parenchyma.training.frozen import HeadOnly, cached_features
from parenchyma.training.initial_weights import InitialWeights, initial_weights, with_encoder
from parenchyma.training.labels import LabelledCase, write_cases
from parenchyma.training.model_folder import check_name, roster_entry, trained_on, write_model, write_roster
from parenchyma.training.preprocessing import CachedCase, DeclinedCase, cached_samples
from parenchyma.training.recipe import Recipe, TrainingError
from parenchyma.training.splits import DataSplit

# The contents of a run's folder. The CSV files name patients, so they are kept out of the model's folder.
MODEL, TEST, OUT_OF_FOLD, DECLINED = "model", "test.csv", "out_of_fold.csv", "declined.csv"
CACHE, CHECKPOINTS = "cache", "checkpoints"

MAX_REASONS_SHOWN = 5

_Line = tuple[float, float]  # the calibration's slope and offset
_NO_FOLD = 0  # the final fit leaves no fold out
_FINAL_MODELS = {
    "refit": "Trained once more from the start, on the {subjects} of all {folds} folds.",
    "average": "The mean of the weights of the {folds} folds' models.",
}


@dataclass(frozen=True)
class Trainer:
    """Trains one model into the folder `out`. Training again into the same folder resumes the run."""

    recipe: Recipe
    out: Path
    name: str
    source: Path | None = None  # the folder of a model to fine-tune
    options: Options = field(default_factory=Options)
    cache: Path | None = None  # `out`/cache by default
    on_progress: Callable[[str, int, int], None] = lambda part, done, total: None
    on_warning: Callable[[str], None] = lambda text: None

    def train(self, rows: Sequence[LabelledCase]) -> Card:
        return replace(self, recipe=with_encoder(self.recipe, self.source))._train(rows)

    def _train(self, rows: Sequence[LabelledCase]) -> Card:
        initial = self._checked_initial_weights()
        seen = {row.patient for row in trained_on(self.source, rows)} if self.source else set()
        split = self._split(rows, seen)
        self._check_resumable(initial, split)
        write_cases(self.out / TEST, [(row, {}) for row in split.test])
        whole = initial.network
        if self.recipe.frozen:
            split = replace(split, training=self._encode(whole, split.training))
            initial = replace(initial, network=HeadOnly(whole.head))
        scores, calibration = self._cross_validate(initial, split)
        card = self._make_card(initial, split, scores, calibration, len(seen & split.folds.keys()))
        whole.load_state_dict(whole.state_dict() | self._final_network(initial, split).state_dict())
        training_rows = [row for row in rows if row.patient in split.folds]
        entry = roster_entry(training_rows, with_patients=not self.recipe.public_data)
        write_roster(self.out / MODEL, [*initial.roster, entry])  # first, so that no model is without it
        card = write_model(self.out / MODEL, card, self._weights_to_save(whole))
        shutil.rmtree(self.out / CHECKPOINTS)
        return card

    def _checked_initial_weights(self) -> InitialWeights:
        """Find errors in the settings now, rather than after hours of preprocessing."""
        if (self.out / MODEL / CARD).exists():
            raise TrainingError(f"{self.out} already contains a finished model. Give another --out.")
        check_name(self.name)
        initial = initial_weights(self.recipe, self.source)
        for stage in self.recipe.stages:
            freeze_before(initial.network, stage.trains)  # raises for an unknown layer
        return initial

    def _split(self, rows: Sequence[LabelledCase], seen: Collection[str]) -> DataSplit:
        used = splits.filter_rows(rows, self.recipe)
        test_patients = splits.choose_test_patients(rows, self.recipe, seen)
        # This raises before any preprocessing if there are too few patients for the folds.
        splits.assign_folds([row for row in used if row.patient not in test_patients], self.recipe)
        if warning := splits.split_warning(rows, used, self.recipe, seen):
            self.on_warning(warning)
        cases = self._preprocess(used)
        declined = [case for case in cases if isinstance(case, DeclinedCase)]
        self._report_declined(declined)
        usable = [case.row for case in cases if isinstance(case, CachedCase)]
        if (after_declines := splits.split_warning(rows, usable, self.recipe, seen)) not in ("", warning):
            self.on_warning(after_declines)
        training = splits.training_cases(cases, test_patients)
        folds = splits.assign_folds([case.row for case in training], self.recipe)
        return DataSplit(training, folds, [row for row in used if row.patient in test_patients], declined)

    def _preprocess(self, rows: Sequence[LabelledCase]) -> list[CachedCase | DeclinedCase]:
        cases: list[CachedCase | DeclinedCase] = []
        samples = cached_samples(rows, self.recipe.input, self.options, self.cache or self.out / CACHE)
        for case in splits.refuse_copies(samples):
            cases.append(case)
            self.on_progress("Preprocessing", len(cases), len(rows))
        return cases

    def _encode(self, network: Classifier, cases: Sequence[CachedCase]) -> list[CachedCase]:
        encoded: list[CachedCase] = []
        for case in cached_features(network, cases, self.recipe, self._device):
            encoded.append(case)
            self.on_progress("Computing features", len(encoded), len(cases))
        return encoded

    def _report_declined(self, declined: Sequence[DeclinedCase]) -> None:
        write_cases(self.out / DECLINED, [(case.row, {"reason": case.reason}) for case in declined])
        if declined:
            counts = splits.case_counts([case.row for case in declined])
            by_class = f"{counts.positive} with the finding, {counts.negative} without"
            self.on_warning(f"Cases declined: {by_class}. {DECLINED} lists them.")
        for reason, count in Counter(case.reason for case in declined).most_common(MAX_REASONS_SHOWN):
            self.on_warning(f"  {count} × {reason}")

    def _check_resumable(self, initial: InitialWeights, split: DataSplit) -> None:
        """Record a hash of this run's cases and settings, and refuse checkpoints that have another."""
        cases = [(case.file.name, case.row.patient, case.row.label) for case in split.training]
        columns = self.recipe.balance_within
        groups = [[splits.column_value(row, name) for name in columns] for row in split.training_rows]
        identity = self.recipe.model_dump_json(), initial.description, cases, groups
        digest, path = hashlib.sha256(repr(identity).encode()).digest(), self.out / CHECKPOINTS / "run"
        if path.exists() and path.read_bytes() != digest:
            raise TrainingError(
                f"{self.out} contains an unfinished run with other cases or settings, or from another "
                f"version of Parenchyma. Resume it as it was started, or delete {path.parent} to start again."
            )
        write_atomically(path, digest)

    def _cross_validate(self, initial: InitialWeights, split: DataSplit) -> tuple[ScoredCases, _Line]:
        """Score each case with the network that was not trained on its patient, and fit the calibration."""
        rows, outputs = list[LabelledCase](), list[float]()
        for fold in range(1, self.recipe.folds + 1):
            network = self._fit(initial, split, fold)
            rows += [case.row for case in split.in_fold(fold)]
            outputs += [self._logit(network, case) for case in split.in_fold(fold)]
        logits = np.array(outputs)
        slope, offset = _platt_scaling(logits, rows) if self.recipe.calibrate else (1, 0)
        scores = expit(slope * logits + offset)
        scored = zip(rows, scores, strict=True)
        table = [(row, {"fold": split.folds[row.patient], "score": score}) for row, score in scored]
        write_cases(self.out / OUT_OF_FOLD, table)
        return ScoredCases.of(rows, scores), (slope, offset)

    def _final_network(self, initial: InitialWeights, split: DataSplit) -> Classifier:
        if self.recipe.final_model == "refit":
            return self._fit(initial, split, _NO_FOLD)
        network, folds = deepcopy(initial.network).to(self._device), range(1, self.recipe.folds + 1)
        network.load_state_dict(average_checkpoints([self._checkpoint_path(fold) for fold in folds]))
        recompute_batch_norms(network, Batches(split.training, self.recipe, _NO_FOLD, self._device))
        return network

    def _fit(self, initial: InitialWeights, split: DataSplit, fold: int) -> Classifier:
        network = deepcopy(initial.network).to(self._device)
        batches = Batches(split.outside_fold(fold), self.recipe, fold, self._device)
        steps = self._steps_by_fold(split)
        earlier, total = sum(list(steps.values())[: list(steps).index(fold)]), sum(steps.values())
        path = self._checkpoint_path(fold)
        fit(network, batches, path, lambda done, _: self.on_progress("Training", earlier + done, total))
        return network.eval()

    def _steps_by_fold(self, split: DataSplit) -> dict[int, int]:
        """Count the steps of every fit, in order, so that the time left is that of the whole run."""
        folds = [*range(1, self.recipe.folds + 1), *[_NO_FOLD] * (self.recipe.final_model == "refit")]
        fits = (Batches(split.outside_fold(fold), self.recipe, fold, self._device) for fold in folds)
        return {each.fold: sum(s.steps_for(each.per_epoch) for s in self.recipe.stages) for each in fits}

    def _make_card(
        self, initial: InitialWeights, split: DataSplit, scores: ScoredCases, line: _Line, seen_count: int
    ) -> Card:
        """`seen_count` is how many of the training patients the starting model was also trained on."""
        measured_on = f"the training {self.recipe.subjects}, out of fold"
        if seen_count:
            measured_on += f", optimistic because the starting model was trained on {seen_count} of them"
        figure = auc_figure(auc(scores), scores.patient_counts, measured_on)
        training = _describe_training(self.recipe, initial, split)
        default_basis = (
            f"Trained on {training.patients.positive} patients with the finding and "
            f"{training.patients.negative} without, starting from {training.started_from}."
        )
        return Card(
            name=self.name,
            task=self.recipe.task,
            input=self.recipe.input,
            basis=self.recipe.basis or default_basis,
            subjects=self.recipe.subjects,
            caveats=(*self.recipe.caveats, *_inherited_caveats(self.source)),
            credit=f"{self.recipe.credit} {initial.credit}".strip(),
            calibration=line,
            cutoff=youden_cutoff(scores),
            training=training,
            figures=(figure,) if figure else (),
        )

    @torch.no_grad()
    def _logit(self, network: Classifier, case: CachedCase) -> float:
        logits = network(case.load()[None].to(self._device, torch.float32))
        return float(logits[0])  # with a frozen encoder, the second is that of an augmented copy

    def _weights_to_save(self, network: Classifier) -> dict[str, torch.Tensor]:
        """Only kernels are saved as float16: they are nearly all of the size, and variances can underflow."""
        return {
            name: each.half() if self.recipe.half_precision and each.ndim > 1 else each
            for name, each in network.state_dict().items()
        }

    def _checkpoint_path(self, fold: int) -> Path:
        return self.out / CHECKPOINTS / f"{f'fold-{fold}' if fold else 'final'}.safetensors"

    @property
    def _device(self) -> torch.device:
        return choose_device(self.options.device)


def _platt_scaling(logits: Numbers, rows: Sequence[LabelledCase]) -> _Line:
    """Fit a slope and an offset as if both classes were equally common. Never reverse the ranking."""
    scaled = logits[:, None] / (spread := logits.std() or 1)
    line = LogisticRegression(class_weight="balanced").fit(scaled, [row.label for row in rows])
    return (float(line.coef_.item() / spread), line.intercept_.item()) if line.coef_.item() > 0 else (1, 0)


def _inherited_caveats(source: Path | None) -> tuple[str, ...]:
    """Quote the basis too, as a starter gives its chief limit there."""
    if source is None:
        return ()
    card = read_card(source)
    limits = " ".join((card.basis, *card.caveats))
    return (f"It was fine-tuned from {card.name}, whose card says: “{limits}”",)


def _describe_training(recipe: Recipe, initial: InitialWeights, split: DataSplit) -> Training:
    settings = recipe.model_dump(
        mode="json", exclude={"task", "input", "basis", "subjects", "caveats", "credit"}
    )
    return Training(
        patients=splits.patient_counts(split.training_rows),
        cases=splits.case_counts(split.training_rows),
        declined_cases=splits.case_counts([case.row for case in split.declined]),
        test_patients=splits.patient_counts(split.test),
        started_from=initial.description,
        final_model=_FINAL_MODELS[recipe.final_model].format(folds=recipe.folds, subjects=recipe.subjects),
        # Of `only`, its columns alone: the values can identify patients.
        recipe=settings | {"only": list(recipe.only), "backbone": recipe.backbone_name},
    )
