"""`parenchyma train`: its options, and what it prints. The work is in `parenchyma.training`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parenchyma.cli.common import Device
from parenchyma.cli.models import exit_on_model_error

if TYPE_CHECKING:
    from analyzers.models.card import Card

PUBLIC_DATA_WARNING = (
    "This recipe sets public_data: the roster will list no patient IDs, and reports will give the recipe's "
    "own description of the training data. To train on your own patients, stop and use a recipe without it."
)
LabelsArgument = Annotated[
    Path,
    typer.Argument(
        metavar="LABELS",
        help="A CSV or XLSX file of path (or inspiration and expiration), patient and label.",
    ),
]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NAME=TITLE", help="Your title for a column: label=ILD. Repeatable."),
]
CacheOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", file_okay=False, help="Keep preprocessed cases here.", show_default="OUT/cache"
    ),
]


def column_titles(pairs: list[str] | None) -> dict[str, str]:
    titles = {name.strip(): title.strip() for name, _, title in (pair.partition("=") for pair in pairs or ())}
    if len(titles) != len(pairs or ()) or not all([*titles, *titles.values()]):
        raise typer.BadParameter(
            "Give each name once, with its title, as in label=ILD.", param_hint="--column"
        )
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
    device: Annotated[Device, typer.Option(help="Where to compute.")] = Device.AUTO,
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

        name, cache, options = name or out.resolve().name, cache or out / CACHE, Options(device.value)
        with progress_bars() as on_progress:
            card = Trainer(chosen, out, name, start, options, cache, on_progress, print_warning).train(rows)
    _print_card(card, out)
    _print_next_step(out, cache)


@contextmanager
def _exit_on_training_error() -> Iterator[None]:
    import torch

    from analyzers.devices import NoGpuError
    from parenchyma.training.recipe import TrainingError

    try:
        yield
    except (NoGpuError, TrainingError) as error:
        raise _exit_with(str(error), 2) from error
    except torch.OutOfMemoryError as error:
        raise _exit_with(
            "The GPU is out of memory. Lower batch_size or input.shape in a recipe.", 1
        ) from error
    except OSError as error:
        raise _exit_with(f"Stopped: {error}. Fix that, then run the same command to resume.", 1) from error
    except KeyboardInterrupt as error:
        raise _exit_with("Interrupted. Run the same command to resume.", 130) from error


def _exit_with(message: str, code: int) -> typer.Exit:
    typer.echo(message, err=True)
    return typer.Exit(code)


def _print_card(card: "Card", out: Path) -> None:
    from analyzers.models.description import describe_auc, describe_counts
    from parenchyma.display import print_line
    from parenchyma.training.trainer import MODEL, OUT_OF_FOLD

    assert card.training
    print_line(f"{card.name}, a research model for {card.task}, is in {out / MODEL}", "bold green")
    print_line(f"Trained on {describe_counts(card.training.patients)}.")
    print_line(f"Set aside for testing: {describe_counts(card.training.test_patients)}.")
    print_line(f"Final model: {card.training.final_model}")
    for figure in card.figures:
        print_line(f"{describe_auc(figure, card.subjects)}.")
    print_line(f"Youden cut-off {card.cutoff:.3f}, from the predictions in {out / OUT_OF_FOLD}")


def _print_next_step(out: Path, cache: Path) -> None:
    from parenchyma.display import print_line
    from parenchyma.training.trainer import MODEL, TEST

    has_test = (out / TEST).exists()
    print_line(
        f"Next, measure it on {'the test patients' if has_test else 'patients that it was not trained on'}:"
    )
    labels = out / TEST if has_test else "OTHER_PATIENTS.csv"
    words = ["parenchyma", "evaluate", out / MODEL, labels, "--out", out / "evaluation", "--cache", cache]
    print_line(f"  {shlex.join(map(str, words))}", "bold")
