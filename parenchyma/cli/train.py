"""`parenchyma train`."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parenchyma.cli.common import Device

if TYPE_CHECKING:
    from analyzers.models.card import Card, Counts
    from parenchyma.training.preprocessing import DeclinedCase
    from parenchyma.training.recipe import Recipe

MOST_REASONS_NAMED = 5
PUBLIC_DATA = (
    "This recipe sets public_data: the roster will know no patient ID, and reports will describe the "
    "training data in the recipe's words. For your own patients, stop and give a recipe without it."
)


def _change(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Changes to the recipe", **limits)


def train(
    labels: Annotated[
        Path,
        typer.Argument(
            metavar="LABELS.csv", help="Columns: path (or inspiration and expiration), patient and label."
        ),
    ],
    recipe: Annotated[
        str,
        typer.Option(
            "--task",
            "--recipe",
            metavar="TASK|FILE",
            help="copd, cf_ild, copd_ct or emphysema_ct for its paper's recipe, or a TOML file of your own.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Where the run is kept.")],
    name: Annotated[str | None, typer.Option(help="The model's name.", show_default="that of DIR")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Start from this model: a name or a folder.")
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="Preprocessed cases, to share between runs."),
    ] = None,
    device: Annotated[Device, typer.Option(help="Where to compute.")] = Device.AUTO,
    kind: Annotated[
        str | None,
        _change("KIND", "For copd: prm, in, ex, in_ex, jacobian, adi, sri or air_change.", "--input"),
    ] = None,
    steps: Annotated[int | None, _change("N", "Steps in each stage, for a quick trial.", min=1)] = None,
    folds: Annotated[int | None, _change("N", "Folds of the cross-validation.", min=2)] = None,
    test_share: Annotated[
        float | None, _change("SHARE", "Of the patients, to set aside: 0.2 by default, 0 for none.")
    ] = None,
) -> None:
    """Train a model on your own labelled cases.

    Sets test patients aside for `parenchyma evaluate`, cross-validates on the others, and writes the model
    to DIR/model. Run the same command again to resume.
    """
    from analyzers.models.store import find_model
    from analyzers.protocol import Options
    from parenchyma.training.labels import read_labels

    with _plain_errors():
        chosen = _recipe(recipe, steps, input=kind and {"kind": kind}, folds=folds, test_share=test_share)
        if chosen.public_data:
            typer.echo(PUBLIC_DATA, err=True)
        rows, first = read_labels(labels), find_model(source) if source else None
        from parenchyma.training.trainer import (
            CACHE,
            Trainer,  # torch is slow to import
        )

        name, cache, options = name or out.resolve().name, cache or out / CACHE, Options(device.value)
        with _progress() as on_progress:
            card = Trainer(chosen, out, name, first, options, cache, on_progress, _show_declined).train(rows)
    _show_card(card, out)
    _show_next_step(out, cache)


def _recipe(source: str, steps: int | None, **changes: object) -> "Recipe":
    from parenchyma.training.recipe import read_recipe

    recipe = read_recipe(source, **{key: value for key, value in changes.items() if value is not None})
    if steps is None:
        return recipe
    stages = tuple(stage.model_copy(update={"steps": steps, "epochs": None}) for stage in recipe.stages)
    return recipe.model_copy(update={"stages": stages})


@contextmanager
def _plain_errors() -> Iterator[None]:
    import torch

    from analyzers.devices import NoGpuError
    from analyzers.models.store import ModelError
    from parenchyma.training.labels import LabelsError
    from parenchyma.training.recipe import TrainingError

    try:
        yield
    except (LabelsError, ModelError, NoGpuError, TrainingError) as error:
        raise _stop(str(error), 2) from error
    except torch.OutOfMemoryError as error:
        raise _stop("The GPU is out of memory. Lower batch_size or input.shape in a recipe.", 1) from error
    except OSError as error:
        raise _stop(f"Stopped: {error}. Put that right, then run the same command to resume.", 1) from error
    except KeyboardInterrupt as error:
        raise _stop("Interrupted. Run the same command to resume.", 130) from error


def _stop(message: str, code: int) -> typer.Exit:
    typer.echo(message, err=True)
    return typer.Exit(code)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """Show a bar for each part of the work on a terminal, and a line for each in a log."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console, bars = Console(stderr=True), dict[str, TaskID]()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as shown:

        def advance(part: str, done: int, total: int) -> None:
            if part not in bars:
                bars[part] = shown.add_task(part, total=total, completed=done)
                if shown.disable:
                    typer.echo(f"{part}: {done} of {total}", err=True)
            shown.update(bars[part], completed=done)

        yield advance


def _show_declined(declined: Sequence["DeclinedCase"]) -> None:
    from parenchyma.display import print_line
    from parenchyma.training.splits import case_counts
    from parenchyma.training.trainer import DECLINED

    if declined:
        counts = _by_class(case_counts([case.row for case in declined]))
        print_line(f"Cases declined: {counts}. {DECLINED} lists them.", "yellow")
    for reason, count in Counter(case.reason for case in declined).most_common(MOST_REASONS_NAMED):
        print_line(f"{count} × {reason}", indent=2)


def _show_card(card: "Card", out: Path) -> None:
    from parenchyma.display import print_line
    from parenchyma.training.trainer import MODEL, OUT_OF_FOLD

    assert card.training
    print_line(f"{card.name}, a research model for {card.task}, is in {out / MODEL}", "bold green")
    print_line(f"Training patients: {_by_class(card.training.patients)}.")
    print_line(f"Test patients, set aside: {_by_class(card.training.test_patients)}.")
    print_line(f"Final model: {card.training.final_model}")
    for figure in card.figures:
        low, high = figure.auc_interval
        print_line(f"AUC {figure.auc:.3f} (95 % interval {low:.3f} to {high:.3f}) on {figure.measured_on}.")
    print_line(f"Youden cut-off {card.cutoff:.3f}, from the predictions in {out / OUT_OF_FOLD}")


def _show_next_step(out: Path, cache: Path) -> None:
    from parenchyma.display import print_line
    from parenchyma.training.trainer import MODEL, TEST

    has_test = (out / TEST).exists()
    print_line(
        f"Next, measure it on {'the test patients' if has_test else 'patients whom it has never seen'}:"
    )
    labels = out / TEST if has_test else "OTHER_PATIENTS.csv"
    words = ["parenchyma", "evaluate", out / MODEL, labels, "--out", out / "evaluation", "--cache", cache]
    print_line(f"  {shlex.join(map(str, words))}", "bold")


def _by_class(counts: "Counts") -> str:
    return f"{counts.positive} with the finding, {counts.negative} without"
