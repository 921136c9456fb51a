"""The card of a newly trained model, from its out-of-fold predictions."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from analyzers.devices import choose_device
from analyzers.models.card import Card, Training
from analyzers.models.store import CARD
from analyzers.networks.classifiers import Classifier
from analyzers.output import write_atomically
from analyzers.protocol import Options
from parenchyma.training.auc import Numbers, ScoredCases, auc_figure, youden_cutoff
from parenchyma.training.batches import Batches
from parenchyma.training.fitting import fit, mean_state, settle_norms, train_only
from parenchyma.training.initial_weights import InitialWeights, initial_weights
from parenchyma.training.labels import LabelledCase, write_cases
from parenchyma.training.model_folder import (
    check_name,
    roster_entry,
    trained_on,
    unknown_cohorts,
    write_model,
    write_roster,
)
from parenchyma.training.preprocessing import CachedCase, DeclinedCase, cached_samples
from parenchyma.training.recipe import Recipe, TrainingError
from parenchyma.training.splits import (
    DataSplit,
    case_counts,
    cell,
    deal_folds,
    patient_counts,
    rows_in_scope,
    set_aside,
    training_cases,
)

_FINAL_MODELS = {
    "refit": "Trained once more from the start, on the patients of all {folds} folds.",
    "average": "The mean of the weights of the {folds} folds' models.",
}


@dataclass(frozen=True)
class OutOfFold:
    """Each training case's logit, from the fold's model that never saw its patient."""

    rows: Sequence[LabelledCase]
    logits: Numbers
    calibrate: bool

    @cached_property
    def calibration(self) -> tuple[float, float]:
        """Platt's scaling, as if both classes were equally common. It never turns the ranking round."""
        if self.calibrate:
            standard = self.logits[:, None] / (spread := self.logits.std() or 1)
            line = LogisticRegression(class_weight="balanced").fit(standard, [row.label for row in self.rows])
            if line.coef_.item() > 0:
                return float(line.coef_.item() / spread), line.intercept_.item()
        return 1, 0

    @cached_property
    def cohort(self) -> ScoredCases:
        slope, offset = self.calibration
        patients, labels = [row.patient for row in self.rows], [row.label for row in self.rows]
        return ScoredCases(np.array(patients), np.array(labels), expit(slope * self.logits + offset))


def new_card(
    name: str, recipe: Recipe, start: InitialWeights, division: DataSplit, found: OutOfFold, seen: int
) -> Card:
    """`seen` is the number of training patients whom the starting model had trained on."""
    optimism = f", too good because the starting model had seen {seen} of them" if seen else ""
    figure = auc_figure(found.cohort, f"the training patients, out of fold{optimism}")
    training = _training(recipe, start, division)
    return Card(
        name=name,
        task=recipe.task,
        input=recipe.input,
        basis=recipe.basis or _basis(training),
        caveats=recipe.caveats,
        credit=f"{recipe.credit} {start.credit}".strip(),
        calibration=found.calibration,
        cutoff=youden_cutoff(found.cohort),
        training=training,
        figures=(figure,) if figure else (),
    )


def _training(recipe: Recipe, start: InitialWeights, division: DataSplit) -> Training:
    # `only` can name patients or accession numbers, so the card gives just its columns.
    settings = recipe.model_dump(mode="json", exclude={"task", "input", "basis", "caveats", "credit"})
    return Training(
        patients=patient_counts(division.training_rows),
        cases=case_counts(division.training_rows),
        declined_cases=case_counts([case.row for case in division.declined]),
        test_patients=patient_counts(division.test),
        started_from=start.description,
        final_model=_FINAL_MODELS[recipe.final_model].format(folds=recipe.folds),
        recipe=settings | {"only": list(recipe.only)},
    )


def _basis(training: Training) -> str:
    return (
        f"Trained on {training.patients.positive} patients with the finding and "
        f"{training.patients.negative} without, starting from {training.started_from}."
    )


# MERGED: From labelled rows to a model: preprocess, divide, cross-validate, then make the final network.


MODEL, TEST, OUT_OF_FOLD, DECLINED = "model", "test.csv", "out_of_fold.csv", "declined.csv"
CACHE, CHECKPOINTS = "cache", "checkpoints"
_NO_FOLD = 0  # the final fit holds out none


@dataclass(frozen=True)
class Trainer:
    """Training again into the same `out` resumes."""

    recipe: Recipe
    out: Path
    name: str
    source: Path | None = None  # a model to transfer from
    options: Options = field(default_factory=Options)
    cache: Path | None = None  # inside `out`, unless given
    on_progress: Callable[[str, int, int], None] = lambda part, done, total: None
    on_declined: Callable[[Sequence[DeclinedCase]], None] = lambda declined: None

    def train(self, rows: Sequence[LabelledCase]) -> Card:
        start = self._checked_start()
        seen = {row.patient for row in trained_on(self.source, rows)} if self.source else set()
        division = self._divide(rows, seen)
        self._claim_checkpoints(start, division)
        write_cases(self.out / TEST, [(row, {}) for row in division.test])
        found = self._cross_validate(start, division)
        card = new_card(self.name, self.recipe, start, division, found, len(seen & division.folds.keys()))
        network = self._final(start, division)
        known = [row for row in rows if row.patient in division.folds]
        cohort = roster_entry(known, with_patients=not self.recipe.public_data)
        roster = [*start.roster, *unknown_cohorts(self.source), cohort]
        write_roster(self.out / MODEL, roster)  # first, so that no model is without it
        card = write_model(self.out / MODEL, card, self._stored(network))
        shutil.rmtree(self.out / CHECKPOINTS)
        return card

    def _checked_start(self) -> InitialWeights:
        """Find every mistake in the settings before hours of preprocessing."""
        if (self.out / MODEL / CARD).exists():
            raise TrainingError(f"{self.out} already holds a finished model. Give another --out.")
        check_name(self.name)
        start = initial_weights(self.recipe, self.source)
        for stage in self.recipe.stages:
            train_only(start.network, stage.trains)
        return start

    def _divide(self, rows: Sequence[LabelledCase], seen: Collection[str]) -> DataSplit:
        used, aside = rows_in_scope(rows, self.recipe), set_aside(rows, self.recipe, seen)
        deal_folds([row for row in used if row.patient not in aside], self.recipe)  # too few already?
        cases = self._preprocess(used)
        declined = [case for case in cases if isinstance(case, DeclinedCase)]
        write_cases(self.out / DECLINED, [(case.row, {"reason": case.reason}) for case in declined])
        self.on_declined(declined)
        training = training_cases(cases, aside)
        folds = deal_folds([case.row for case in training], self.recipe)
        return DataSplit(training, folds, [row for row in used if row.patient in aside], declined)

    def _preprocess(self, rows: Sequence[LabelledCase]) -> list[CachedCase | DeclinedCase]:
        cases: list[CachedCase | DeclinedCase] = []
        for case in cached_samples(rows, self.recipe.input, self.options, self.cache or self.out / CACHE):
            cases.append(case)
            self.on_progress("Preprocessing", len(cases), len(rows))
        return cases

    def _claim_checkpoints(self, start: InitialWeights, division: DataSplit) -> None:
        cases = [(case.file.name, case.row.patient, case.row.label) for case in division.training]
        groups = [[cell(row, name) for name in self.recipe.balance_within] for row in division.training_rows]
        facts = self.recipe.model_dump_json(), start.description, cases, groups
        digest, path = hashlib.sha256(repr(facts).encode()).digest(), self.out / CHECKPOINTS / "run"
        if path.exists() and path.read_bytes() != digest:
            raise TrainingError(
                f"{self.out} holds an unfinished run with other cases or settings. "
                f"Repeat that command to resume it, or delete {path.parent} to start again."
            )
        write_atomically(path, digest)

    def _cross_validate(self, start: InitialWeights, division: DataSplit) -> OutOfFold:
        rows, logits = list[LabelledCase](), list[float]()
        for fold in range(1, self.recipe.folds + 1):
            network = self._fitted(start, division, fold, f"Fold {fold} of {self.recipe.folds}")
            rows += [case.row for case in division.held_out(fold)]
            logits += [self._logit(network, case) for case in division.held_out(fold)]
        found = OutOfFold(rows, np.array(logits), self.recipe.calibrate)
        scored = zip(rows, found.cohort.scores, strict=True)
        table = [(row, {"fold": division.folds[row.patient], "score": score}) for row, score in scored]
        write_cases(self.out / OUT_OF_FOLD, table)
        return found

    def _final(self, start: InitialWeights, division: DataSplit) -> Classifier:
        if self.recipe.final_model == "refit":
            return self._fitted(start, division, _NO_FOLD, "Final model")
        network = deepcopy(start.network).to(self._device)
        network.load_state_dict(mean_state([self._checkpoint(fold + 1) for fold in range(self.recipe.folds)]))
        settle_norms(network, Batches(division.training, self.recipe, _NO_FOLD, self._device))
        return network

    def _fitted(self, start: InitialWeights, division: DataSplit, fold: int, title: str) -> Classifier:
        network = deepcopy(start.network).to(self._device)
        batches = Batches(division.outside(fold), self.recipe, fold, self._device)
        fit(network, batches, self._checkpoint(fold), partial(self.on_progress, title))
        return network.eval()

    @torch.no_grad()
    def _logit(self, network: Classifier, case: CachedCase) -> float:
        return float(network(case.load()[None].to(self._device)))

    def _stored(self, network: Classifier) -> dict[str, torch.Tensor]:
        """Only kernels are halved: they are nearly all the bytes, and a variance can be too small for it."""
        halve = self.recipe.half_precision
        return {
            name: each.half() if halve and each.ndim > 1 else each
            for name, each in network.state_dict().items()
        }

    def _checkpoint(self, fold: int) -> Path:
        return self.out / CHECKPOINTS / f"{f'fold-{fold}' if fold else 'final'}.safetensors"

    @property
    def _device(self) -> torch.device:
        return choose_device(self.options.device)
