"""The lung fields' Dice on the adults who were set aside, and which images have no fields.

Run as `python -m benchmarks.lung_fields ../shared/data`.
"""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from analyzers.geometry import Floats
from analyzers.radiograph.frontal_check import classify_image
from analyzers.radiograph.lung_fields import field_probability, why_no_fields
from tools.frontal_check.training_data import read_chests, read_grey
from tools.lung_fields import read_masked

TARGET_DICE = 0.92


def dice(picture: Floats, mask: Floats) -> float:
    probability = Image.fromarray(field_probability(picture)).resize(
        mask.shape[::-1], Image.Resampling.BICUBIC
    )
    found, drawn = np.asarray(probability) > 0.5, mask > 0.5
    return float(2 * (found & drawn).sum() / (found.sum() + drawn.sum()))


def groups(data: Path) -> Iterator[tuple[str, Iterable[Floats]]]:
    def read(folder: str, **columns: str) -> Iterator[Floats]:
        with (data / "cxr" / folder / "labels.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if columns.items() <= row.items()]
        return (read_grey(data / "cxr" / folder / row["path"]) for row in rows)

    chests = read_chests(data, set_aside=True)
    yield "NIH, held-out patients", chests
    yield "  the left or right half", (np.hsplit(each, 2)[n % 2] for n, each in enumerate(chests[:200]))
    yield "  the upper half", (each[: len(each) // 2] for each in chests[:200])
    yield "  the lower half", (each[len(each) // 2 :] for each in chests[:200])
    yield "NIH, further PA films", read("nih-more")
    for shows in ("frontal_chest", "lateral_chest", "ct_slice"):
        yield f"COVID-19 collection, {shows}", read("views", shows=shows)


def passes_frontal_check(image: Floats) -> bool:
    found = classify_image(np.ascontiguousarray(image))
    return found.is_frontal and not (found.quarter_turns or found.is_negative)


def main(data: Path) -> None:
    scores = [dice(*pair) for pair in read_masked(data, "test")]
    mean = float(np.mean(scores))
    print(f"Dice on {len(scores)} films: mean {mean:.3f}, from {min(scores):.3f} to {max(scores):.3f}")
    print(f"{'':38}{'Images':>8}{'Fields found':>14}{'Frontal':>9}{'Both':>6}")
    for name, images in groups(data):
        found, frontal = np.array(
            [(not why_no_fields(each), passes_frontal_check(each)) for each in images]
        ).T
        print(
            f"{name:38}{len(found):8}{found.sum():14}{frontal.sum():9}{(found & frontal).sum():6}", flush=True
        )
    if mean < TARGET_DICE:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)
