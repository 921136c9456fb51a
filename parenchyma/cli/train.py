"""`parenchyma train`: its options, and what it prints. The work is in `parenchyma.training`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from analyzers.devices import NoGpuError
from parenchyma.cli.common import DEVICE_OPTION, fail
from parenchyma.cli.models import exit_on_model_error

if TYPE_CHECKING:
    from analyzers.models.card import Card

PUBLIC_DATA_WARNING = (
    "This recipe sets public_data: the roster will list no patient IDs, and reports will give the recipe's "
    "own description of the training data. To train on your own patients, stop and use a recipe without it."
)
_LABELS_HELP = "A CSV or XLSX file of path (or inspiration and expiration), patient and label."
LabelsArgument = Annotated[Path, typer.Argument(metavar="LABELS", help=_LABELS_HELP)]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NAME=TITLE", help="Your title for a column: label=ILD. Repeatable."),
]
_CACHE_HELP = "The folder for preprocessed cases. By default, cache in --out."
CacheOption = Annotated[Path | None, typer.Option(metavar="DIR", file_okay=False, help=_CACHE_HELP)]


def column_titles(pairs: list[str] | None) -> dict[str, str]:
    titles = {name.strip(): title.strip() for name, _, title in (pair.partition("=") for pair in pairs or ())}
    if len(titles) != len(pairs or ()) or not all([*titles, *titles.values()]):
        fail("Give each --column once, as a name and your title for it: --column label=ILD.", 2)
    return titles


def _recipe_option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Changes to the recipe", **limits)


def train(
    labels: LabelsArgument,
    recipe: Annotated[
        str,
        typer.Option(
            "--task",
            "--recipe",
            metavar="TASK|FILE",
            help="copd, cf_ild, copd_ct or emphysema_ct for its paper's recipe, or a TOML file of your own.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="The run's folder.")],
    name: Annotated[str | None, typer.Option(help="The model's name.", show_default="that of DIR")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Start from this model: a name or a folder.")
    ] = None,
    columns: ColumnsOption = None,
    cache: CacheOption = None,
    device: Annotated[str, DEVICE_OPTION] = "auto",
    kind: Annotated[
        str | None,
        _recipe_option("KIND", "For copd: prm, in, ex, in_ex, jacobian, adi, sri or air_change.", "--input"),
    ] = None,
    steps: Annotated[int | None, _recipe_option("N", "Steps per stage, for a quick trial.", min=1)] = None,
    folds: Annotated[int | None, _recipe_option("N", "Folds of the cross-validation.", min=2)] = None,
    test_share: Annotated[
        float | None, _recipe_option("SHARE", "The fraction of patients to test on: 0.2 by default, or 0.")
    ] = None,
) -> None:
    """Train a model on your own labelled cases.

    Sets test patients aside for `parenchyma evaluate`, cross-validates on the others, and writes the model
    to DIR/model. Run the same command again to resume.
    """
    from analyzers.models.store import find_model
    from analyzers.protocol import Options
    from parenchyma.display import print_warning, progress_bars
    from parenchyma.training.labels import read_labels
    from parenchyma.training.recipe import read_recipe

    changes = {"input": kind and {"kind": kind}, "folds": folds, "test_share": test_share}
    with exit_on_model_error(), _exit_on_training_error():
        chosen = read_recipe(recipe, **{key: value for key, value in changes.items() if value is not None})
        if steps is not None:
            chosen = chosen.with_steps(steps)
        if chosen.public_data:
            typer.echo(PUBLIC_DATA_WARNING, err=True)
        rows, start = read_labels(labels, column_titles(columns)), find_model(source) if source else None
        from parenchyma.training.trainer import CACHE, Trainer  # slow to import, so after the quick checks

        name, cache, options = name or out.resolve().name, cache or out / CACHE, Options(device)
        with progress_bars() as on_progress:
            card = Trainer(chosen, out, name, start, options, cache, on_progress, print_warning).train(rows)
    _print_result(card, out, cache)


@contextmanager
def _exit_on_training_error() -> Iterator[None]:
    import torch

    from parenchyma.training.recipe import TrainingError

    try:
        yield
    except (NoGpuError, TrainingError) as error:
        fail(str(error), 2)
    except torch.OutOfMemoryError:
        fail("The GPU is out of memory. Lower batch_size or input.shape in a recipe.")
    except OSError as error:
        fail(f"Stopped: {error}. Fix that, then run the same command to resume.")
    except KeyboardInterrupt:
        fail("Interrupted. Run the same command to resume.", 130)


def _print_result(card: "Card", out: Path, cache: Path) -> None:
    from analyzers.models.description import describe_auc, describe_counts
    from parenchyma.display import print_line
    from parenchyma.training.trainer import MODEL, OUT_OF_FOLD, TEST

    assert card.training
    print_line(f"{card.name}, a research model for {card.task}, is in {out / MODEL}", "bold green")
    print_line(f"Trained on {describe_counts(card.training.patients)}.")
    print_line(f"Set aside for testing: {describe_counts(card.training.test_patients)}.")
    print_line(f"Final model: {card.training.final_model}")
    for figure in card.figures:
        print_line(f"{describe_auc(figure, card.subjects)}.")
    print_line(f"Youden cut-off {card.cutoff:.3f}, from the predictions in {out / OUT_OF_FOLD}")
    labels = out / TEST if (out / TEST).exists() else "OTHER_PATIENTS.csv"
    print_line("Next, measure it on patients that it was not trained on:")
    words = ["parenchyma", "evaluate", out / MODEL, labels, "--out", out / "evaluation", "--cache", cache]
    print_line(f"  {shlex.join(map(str, words))}", "bold")
