"""Score a run's test patients, and make its model the CF-ILD starter with that figure on its card.

python -m benchmarks.cf_ild_starter RUN
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from analyzers.evaluation.cohort import Cohort
from analyzers.evaluation.scoring import predictions
from analyzers.models.folder import STARTERS, read_card, write_card
from analyzers.protocol import Options
from analyzers.training.labels import read_labels
from analyzers.training.record import figure_of
from analyzers.training.trainer import CACHE, MODEL, TEST


def install(run: Path) -> None:
    scored = predictions(run / MODEL, read_labels(run / TEST), Options("cpu"), run / CACHE)
    columns = zip(*((each.row.patient, each.row.label, each.score) for each in scored), strict=True)
    figure = figure_of(Cohort(*map(np.array, columns)), "NIH test patients (PA, origin a) that it never saw")
    card, starter = read_card(run / MODEL), STARTERS / "cf_ild"
    shutil.copytree(run / MODEL, starter, dirs_exist_ok=True)
    write_card(starter, card.model_copy(update={"figures": (figure, *card.figures)}))
    print(figure)


if __name__ == "__main__":
    install(Path(sys.argv[1]))
