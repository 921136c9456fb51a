"""Installs a training run's model as the CF-ILD starter, with its AUC on the test patients on its card."""

import shutil
from pathlib import Path

import numpy as np
import typer

from analyzers.models.store import STARTERS, read_card
from analyzers.protocol import Options
from parenchyma.evaluation.run import predict_cases
from parenchyma.training.auc import ScoredCases, auc, auc_figure
from parenchyma.training.labels import read_labels
from parenchyma.training.model_folder import write_card
from parenchyma.training.trainer import CACHE, MODEL, TEST


def main(run: Path) -> None:
    """Make the CF-ILD starter from RUN, the output folder of `parenchyma train`."""
    rows = read_labels(run / TEST)
    scores = [each.score for each in predict_cases(run / MODEL, rows, Options("cpu"), run / CACHE)]
    cases = ScoredCases.of(rows, np.array(scores))
    figure = auc_figure(
        auc(cases), cases.patient_counts, "NIH test patients (PA, origin a) that it never saw"
    )
    card, starter = read_card(run / MODEL), STARTERS / "cf_ild"
    shutil.copytree(run / MODEL, starter, dirs_exist_ok=True)
    write_card(starter, card.model_copy(update={"figures": (figure, *card.figures)}))
    print(figure)


if __name__ == "__main__":
    typer.run(main)
