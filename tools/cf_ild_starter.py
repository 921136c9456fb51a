"""Score a run's test patients, and make its model the CF-ILD starter with that figure on its card.

python -m benchmarks.cf_ild_starter RUN
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from analyzers.models.store import STARTERS, read_card
from analyzers.protocol import Options
from parenchyma.evaluation.summary import predict_cases
from parenchyma.training.auc import ScoredCases, auc_figure
from parenchyma.training.labels import read_labels
from parenchyma.training.model_folder import write_card
from parenchyma.training.trainer import CACHE, MODEL, TEST


def install(run: Path) -> None:
    scored = predict_cases(run / MODEL, read_labels(run / TEST), Options("cpu"), run / CACHE)
    columns = zip(*((each.row.patient, each.row.label, each.score) for each in scored), strict=True)
    figure = auc_figure(
        ScoredCases(*map(np.array, columns)), "NIH test patients (PA, origin a) that it never saw"
    )
    card, starter = read_card(run / MODEL), STARTERS / "cf_ild"
    shutil.copytree(run / MODEL, starter, dirs_exist_ok=True)
    write_card(starter, card.model_copy(update={"figures": (figure, *card.figures)}))
    print(figure)


if __name__ == "__main__":
    install(Path(sys.argv[1]))
