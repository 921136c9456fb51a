"""How the frontal-chest check classifies images that were not in its training data.

Run as `python -m benchmarks.frontal_check ../shared/data`.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import typer

from analyzers.geometry import Floats
from analyzers.radiograph.frontal_check import classify_image
from tools.frontal_check.synthetic_images import projections, read_scan, slices
from tools.frontal_check.training_data import read_chests, read_grey


def label_of(image: Floats) -> str:
    found = classify_image(np.ascontiguousarray(image))
    return (
        "turned" if found.quarter_turns else "negative" if found.is_negative else found.content.name.lower()
    )


def groups(data: Path) -> Iterator[tuple[str, Iterable[Floats]]]:
    chests, random = read_chests(data, set_aside=True), np.random.default_rng(0)
    yield "NIH, held-out patients", chests
    yield "  mirrored", (chest[:, ::-1] for chest in chests)
    yield "  turned", (np.rot90(chest, 1 + index % 3) for index, chest in enumerate(chests))
    yield "  inverted", (1 - chest for chest in chests)
    scan = read_scan(data / "ct/lung1-001")
    yield "Another CT, lateral projections", projections(scan, 90, 20, random)
    yield "  slices in three planes", (each for axis in range(3) for each in slices(scan, axis, 40, random))
    with (data / "cxr/views/labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    for shows in sorted({row["shows"] for row in rows}):
        paths = (data / "cxr/views" / row["path"] for row in rows if row["shows"] == shows)
        yield f"COVID-19 collection, {shows}", map(read_grey, paths)


def main(data: Path) -> None:
    for name, images in groups(data):
        print(f"{name:38}{dict(Counter(map(label_of, images)).most_common())}", flush=True)


if __name__ == "__main__":
    typer.run(main)
