"""How far a CF-ILD score moves between a DICOM film and its 256-pixel copies.

Run as `python -m benchmarks.cf_ild_resampling ../shared/data`. It exits 1 if the target is missed.
"""

import tempfile
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from analyzers.models.inference import load_model
from analyzers.models.store import STARTERS, read_card
from analyzers.radiograph.scoring import picture_input
from parenchyma.training.preprocessing import load_radiograph

FILMS = ("chest-fuji", "chest-nih-jpeg", "chest-philips-jpeg2000")
FILTERS = ("LANCZOS", "BICUBIC", "BILINEAR", "BOX")
MAX_CHANGE = 0.04
COPIES = [(name, None) for name in FILTERS] + [("LANCZOS", 95), ("LANCZOS", 90)]  # with a JPEG quality
HARSH_COPIES = [("NEAREST", None), ("LANCZOS", 75)]  # these are reported, and have no target


def score(model: Path, path: Path) -> float:
    loaded = load_model(model, "cpu")
    picture = load_radiograph(path, loaded.card.input)
    return float(loaded.predict(picture_input(picture, loaded.card.input)[0][None])[0])


def score_changes(model: Path, film: Path, copies: list[tuple[str, int | None]]) -> list[float]:
    image = Image.fromarray((255 * load_radiograph(film, read_card(model).input)).round().astype(np.uint8))
    original, changes = score(model, film), []
    with tempfile.TemporaryDirectory() as folder:
        for method, quality in copies:
            path = Path(folder, "copy.jpg" if quality else "copy.png")
            image.resize((256, 256), Image.Resampling[method]).save(path, quality=quality)
            changes.append(score(model, path) - original)
    return changes


def main(data: Path, model: Path = STARTERS / "cf_ild") -> None:
    copies = COPIES + HARSH_COPIES
    changes = np.array([score_changes(model, data / f"cxr/dicom/{name}.dcm", copies) for name in FILMS]).T
    for (method, quality), by_film in zip(copies, changes, strict=True):
        print(f"{method:10}{f'JPEG {quality}' if quality else 'PNG':9}", *map("{:+.3f}".format, by_film))
    raise typer.Exit(int(abs(changes[: len(COPIES)]).max() > MAX_CHANGE))


if __name__ == "__main__":
    typer.run(main)
