"""The time from a full-size radiograph's file to its result objects, compared with a plain forward pass.

Run as `python -m benchmarks.radiograph`. It exits 1 if the target is missed.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import typer
from monai.networks.nets.densenet import DenseNet121
from PIL import Image

from analyzers.cf_ild import CfIld
from analyzers.dicom.studies import find_studies
from analyzers.models.store import STARTERS, read_card
from analyzers.phantom.files import project_radiograph, radiograph_dataset
from analyzers.phantom.pair import SMALL, make_pair
from analyzers.pipeline import analyze
from analyzers.protocol import Options
from sr_templates.render import render

SIDE = 3000  # a 42 cm detector with 0.14 mm pixels
PASSES, EXTRA_SECONDS = 1.5, 1.0
WHOLE, PLAIN = "whole path", "plain forward pass"


class Stopwatch:
    def __init__(self, cpu_time: bool) -> None:
        self._now = time.process_time if cpu_time else time.perf_counter
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self._seconds[name].append(self._now() - start)

    def medians(self) -> dict[str, float]:
        """Leave out the first run, which loads the model."""
        return {name: statistics.median(seconds[1:]) for name, seconds in self._seconds.items()}


def write_full_size(path: Path) -> None:
    picture = Image.fromarray(project_radiograph(make_pair(SMALL))).resize(
        (SIDE, SIDE), Image.Resampling.BILINEAR
    )
    radiograph_dataset(np.asarray(picture)).save_as(path, enforce_file_format=True)


def whole_path(path: Path, options: Options, watch: Stopwatch) -> None:
    with watch.timing("read, check, score, Grad-CAM"):
        [result] = analyze(find_studies([path])[0], options, analyzers=[CfIld()]).results
    with watch.timing("render, write"):
        for each in render(result).objects:
            with path.with_name(f"{each.name}.dcm").open("wb") as file:
                each.write(file)


def main(model: Path = STARTERS / "cf_ild", runs: int = 7, cpu_time: bool = False) -> None:
    shape, watch = read_card(model).input.shape, Stopwatch(cpu_time)
    plain = DenseNet121(spatial_dims=2, in_channels=3, out_channels=1).eval()
    with tempfile.TemporaryDirectory() as folder:
        write_full_size(path := Path(folder, "radiograph.dcm"))
        for _ in range(1 + runs):
            with watch.timing(WHOLE):
                whole_path(path, Options(device="cpu", models={"cf_ild": model}), watch)
            with watch.timing(PLAIN), torch.inference_mode():
                plain(torch.rand(1, 3, *shape))
    seconds = watch.medians()
    seconds["target"] = PASSES * seconds[PLAIN] + EXTRA_SECONDS
    print(f"{SIDE} × {SIDE} pixels, model input {shape[0]} × {shape[1]}, {torch.get_num_threads()} threads")
    for name, value in seconds.items():
        print(f"{name:30}{value:6.2f} s")
    raise typer.Exit(int(seconds[WHOLE] > seconds["target"]))


if __name__ == "__main__":
    typer.run(main)
