"""`parenchyma train`: its options, and what it prints. The work is in `parenchyma.training`."""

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

MAX_REASONS_SHOWN = 5
PUBLIC_DATA_WARNING = (
    "This recipe sets public_data: the roster will list no patient IDs, and reports will give the recipe's "
    "own description of the training data. To train on your own patients, stop and use a recipe without it."
)


def _recipe_option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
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
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="The run's folder.")],
    name: Annotated[str | None, typer.Option(help="The model's name.", show_default="that of DIR")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Start from this model: a name or a folder.")
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="A shared folder of preprocessed cases."),
    ] = None,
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
    from parenchyma.training.labels import read_labels
    from parenchyma.training.recipe import read_recipe

    changes = {"input": kind and {"kind": kind}, "folds": folds, "test_share": test_share}
    with _exit_on_training_error():
        chosen = read_recipe(recipe, **{key: value for key, value in changes.items() if value is not None})
        if steps is not None:
            chosen = chosen.with_steps(steps)
        if chosen.public_data:
            typer.echo(PUBLIC_DATA_WARNING, err=True)
        rows, start = read_labels(labels), find_model(source) if source else None
        from parenchyma.training.trainer import CACHE, Trainer  # slow to import, so after the quick checks

        name, cache, options = name or out.resolve().name, cache or out / CACHE, Options(device.value)
        with progress_bars(log=True) as on_progress:
            card = Trainer(chosen, out, name, start, options, cache, on_progress, _print_declined).train(rows)
    _print_card(card, out)
    _print_next_step(out, cache)


@contextmanager
def _exit_on_training_error() -> Iterator[None]:
    import torch

    from analyzers.devices import NoGpuError
    from analyzers.models.store import ModelError
    from parenchyma.training.labels import LabelsError
    from parenchyma.training.recipe import TrainingError

    try:
        yield
    except (LabelsError, ModelError, NoGpuError, TrainingError) as error:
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


@contextmanager
def progress_bars(*, log: bool) -> Iterator[Callable[[str, int, int], None]]:
    """Show a bar for each part of the work. Without a terminal, print a line for each if `log` is set."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console, bars = Console(stderr=True), dict[str, TaskID]()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as shown:

        def advance(part: str, done: int, total: int) -> None:
            if part not in bars:
                bars[part] = shown.add_task(part, total=total, completed=done)
                if shown.disable and log:
                    typer.echo(f"{part}: {done} of {total}", err=True)
            shown.update(bars[part], completed=done)

        yield advance


def _print_declined(declined: Sequence["DeclinedCase"]) -> None:
    from parenchyma.display import print_line
    from parenchyma.training.splits import case_counts
    from parenchyma.training.trainer import DECLINED

    if declined:
        counts = _describe_counts(case_counts([case.row for case in declined]))
        print_line(f"Cases declined: {counts}. {DECLINED} lists them.", "yellow")
    for reason, count in Counter(case.reason for case in declined).most_common(MAX_REASONS_SHOWN):
        print_line(f"{count} × {reason}", indent=2)


def _print_card(card: "Card", out: Path) -> None:
    from parenchyma.display import print_line
    from parenchyma.training.trainer import MODEL, OUT_OF_FOLD

    assert card.training
    print_line(f"{card.name}, a research model for {card.task}, is in {out / MODEL}", "bold green")
    print_line(f"Training patients: {_describe_counts(card.training.patients)}.")
    print_line(f"Test patients, set aside: {_describe_counts(card.training.test_patients)}.")
    print_line(f"Final model: {card.training.final_model}")
    for figure in card.figures:
        low, high = figure.auc_interval
        print_line(f"AUC {figure.auc:.3f} (95 % CI {low:.3f} to {high:.3f}) on {figure.measured_on}.")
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


def _describe_counts(counts: "Counts") -> str:
    return f"{counts.positive} with the finding, {counts.negative} without"
