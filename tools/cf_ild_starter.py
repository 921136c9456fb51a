"""Trains the CF-ILD starter on ChestX-ray14, measures it, and installs it. See tools/README.md."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import typer
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.stats import binomtest

from analyzers.errors import UnfitInputError
from analyzers.models.card import AucFigure
from analyzers.models.description import describe_auc
from analyzers.models.inference import load_model
from analyzers.models.store import STARTERS, read_card
from analyzers.radiograph.lung_fields import field_probability
from analyzers.radiograph.scoring import picture_input
from parenchyma.display import progress_bars
from parenchyma.training.auc import Flags, ScoredCases, auc, auc_figure
from parenchyma.training.labels import LabelledCase, read_labels
from parenchyma.training.model_folder import trained_on, write_card
from parenchyma.training.preprocessing import load_radiograph
from parenchyma.training.recipe import read_recipe
from parenchyma.training.trainer import MODEL, OUT_OF_FOLD, Trainer

NAME = "cf-ild-starter"
# Disputed films form groups of one class, so they are scored out of fold but never drawn for training.
RUN_SETTINGS = {"balance_within": ["origin", "disputed"], "test_share": 0, "bfloat16": True}
TRAINING_ORIGINS = ("a", "d")  # the others have very few positives
TEST_ORIGINS = (*TRAINING_ORIGINS, "b")
SIDE_PX = 256
NEAR_PX = SIDE_PX * 2 / 35  # 2 cm. The files have no pixel size, so a film is taken to be 35 cm wide

Point = tuple[int, int]  # a row and a column

app = typer.Typer()


@dataclass(frozen=True)
class ScoredFilm:
    film: LabelledCase
    score: float
    peak: Point  # of the heat
    is_peak_in_field: bool


def is_test_patient(patient: str) -> bool:
    return int(patient) % 5 == 1


def read_films(data: Path) -> list[LabelledCase]:
    """Return the PA films of both folders, with the radiologists' label and outline where there is one."""
    reviewed = {row.paths: row for row in read_labels(data / "cxr/outlines/labels.csv")}
    films = []
    for row in (*read_labels(data / "cxr/nih/labels.csv"), *read_labels(data / "cxr/nih-more/labels.csv")):
        other = reviewed.get(row.paths)
        added = {"radiologists": str(int(other.label)), "mask": other.extra["mask"]} if other else {}
        films.append(replace(row, extra={"radiologists": "", "mask": "", **row.extra, **added}))
    return [film for film in films if film.extra["view"] == "PA"]


def training_films(films: Sequence[LabelledCase]) -> list[LabelledCase]:
    """A film is positive if its report or the radiologists say so, and disputed if only its report does."""
    return [
        replace(
            film,
            label=film.label or film.extra["radiologists"] == "1",
            extra={**film.extra, "disputed": str(int(film.label and film.extra["radiologists"] == "0"))},
        )
        for film in films
        if not is_test_patient(film.patient) and _is_used(film, TRAINING_ORIGINS)
    ]


@app.command()
def train(data: Path, run: Path) -> None:
    """Train into the folder RUN, without the test patients, and print the out-of-fold AUCs."""
    recipe, films = read_recipe(NAME, **RUN_SETTINGS), read_films(data)
    with progress_bars() as on_progress:
        trainer = Trainer(recipe, run, NAME, on_progress=on_progress, on_warning=typer.echo)
        card = trainer.train(training_films(films))
    scores = {row.paths: float(row.extra["score"]) for row in read_labels(run / OUT_OF_FOLD)}
    scored = [(film, scores[film.paths]) for film in films if film.paths in scores]
    figures = auc_figures(scored, TRAINING_ORIGINS, "the training patients, out of fold")
    write_card(run / MODEL, card.model_copy(update={"figures": figures}))


@app.command()
def measure(data: Path, model: Path, compare: Path | None = None, install: bool = False) -> None:
    """Score the test patients with MODEL, and with another model to compare. Do this once, at the end."""
    films = read_films(data)
    test = [film for film in films if is_test_patient(film.patient) and _is_used(film, TEST_ORIGINS)]
    outlined = [film for film in films if film.extra["mask"]]
    near = {film.paths: _near_outline(data, film) for film in outlined}
    point = _best_point(near[film.paths] for film in outlined if not is_test_patient(film.patient))
    seen = {film.patient for film in trained_on(compare, films)} if compare else set()
    for folder in (model, compare) if compare else (model,):
        typer.echo(folder)
        scored = score_films(folder, test)
        pairs = [(each.film, each.score) for each in scored]
        if folder == model:
            figures = auc_figures(pairs, TEST_ORIGINS, "NIH test patients")
        if compare:
            unseen = [pair for pair in pairs if pair[0].patient not in seen]
            auc_figures(unseen, TEST_ORIGINS, "test patients that neither model saw")
        _print_peaks(scored)
        _print_outline_rates(scored, near, point)
    if install:
        card, starter = read_card(model), STARTERS / "cf_ild"
        shutil.copytree(model, starter, dirs_exist_ok=True)
        write_card(starter, card.model_copy(update={"figures": (*figures, *card.figures)}))


@app.command()
def peaks(data: Path, model: Path = STARTERS / "cf_ild") -> None:
    """Say where the heat peaks, without the test patients: on every third film of the patients left over."""
    films = [film for film in read_films(data) if not is_test_patient(film.patient)]
    trained = {film.patient for film in training_films(films)}
    _print_peaks(score_films(model, [film for film in films if film.patient not in trained][::3]))
    outlined = [film for film in films if film.extra["mask"]]
    near = {film.paths: _near_outline(data, film) for film in outlined}
    _print_outline_rates(score_films(model, outlined), near, _best_point(near.values()))


def score_films(folder: Path, films: Sequence[LabelledCase]) -> list[ScoredFilm]:
    """Leave out the films that the model declines."""
    model, scored = load_model(folder, "cpu"), []
    for film in films:
        with suppress(UnfitInputError):
            picture = load_radiograph(film.paths[0], model.card.input)
            score, heat = model.explain(picture_input(picture, model.card.input)[0])
            peak = divmod(int(_resized(Image.fromarray(heat)).argmax()), SIDE_PX)
            fields = _resized(Image.fromarray(field_probability(picture))) > 0.5
            scored.append(ScoredFilm(film, score, peak, bool(fields[peak])))
    return scored


def auc_figures(
    scored: Sequence[tuple[LabelledCase, float]], origins: Sequence[str], patients: str
) -> tuple[AucFigure, ...]:
    """Print and return the AUC in each origin by NIH's label, and in all by the radiologists' label."""
    groups = {f"origin {name}": [s for s in scored if s[0].extra["origin"] == name] for name in origins}
    groups["radiologists' labels"] = [
        (replace(film, label=film.extra["radiologists"] == "1"), score)
        for film, score in scored
        if film.extra["radiologists"]
    ]
    figures = []
    for name, group in groups.items():
        cases = ScoredCases.of([film for film, _ in group], [score for _, score in group])
        if figure := auc_figure(auc(cases), cases.patient_counts, f"{patients} (PA, {name})"):
            typer.echo(describe_auc(figure))
            figures.append(figure)
    return tuple(figures)


def _is_used(film: LabelledCase, origins: Sequence[str]) -> bool:
    return film.extra["origin"] in origins or bool(film.extra["radiologists"])


def _near_outline(data: Path, film: LabelledCase) -> Flags:
    outline = _resized(Image.open(data / "cxr/outlines" / film.extra["mask"]).convert("L")) > 0
    return np.asarray(distance_transform_edt(~outline) <= NEAR_PX)


def _resized(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((SIDE_PX, SIDE_PX), Image.Resampling.BILINEAR))


def _best_point(areas: Iterable[Flags]) -> Point:
    return divmod(int(np.sum(list(areas), 0).argmax()), SIDE_PX)


def _print_peaks(scored: Sequence[ScoredFilm]) -> None:
    _print_rate("Peak in a lung field", [each.is_peak_in_field for each in scored])
    _print_rate("Peak in the central quarter", [abs(each.peak[1] / SIDE_PX - 0.5) < 1 / 8 for each in scored])


def _print_outline_rates(
    scored: Sequence[ScoredFilm], near: Mapping[tuple[Path, ...], Flags], point: Point
) -> None:
    outlined = [each for each in scored if each.film.paths in near]
    _print_rate("Peak near an outline", [near[each.film.paths][each.peak] for each in outlined])
    _print_rate(f"The fixed point {point}", [near[each.film.paths][point] for each in outlined])


def _print_rate(name: str, hits: Sequence[bool]) -> None:
    low, high = binomtest(int(sum(hits)), len(hits)).proportion_ci()
    typer.echo(f"{name}: {sum(hits)} of {len(hits)}, {np.mean(hits):.1%} ({low:.1%} to {high:.1%})")


if __name__ == "__main__":
    app()
