"""Turns a labelled case's files into a network input, and caches it on disk.

Images are selected, checked and declined by the same code as in an analysis.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from analyzers.ct import measures, prm
from analyzers.ct.phases import prepare
from analyzers.ct.registered_pair import MeasuredPair, align, class_percentages
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScans, require_chest_scans
from analyzers.ct.scores import PRM_INPUT_VALUES, pair_input, prm_input, volume_input
from analyzers.ct.selection import choose_inspiration, choose_pair
from analyzers.dicom.decoding import PixelWords
from analyzers.dicom.paths import file_message
from analyzers.dicom.studies import Study, is_volume_file, open_one_study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Floats, Grid, Labels
from analyzers.models.card import InputSpec
from analyzers.output import write_atomically
from analyzers.product import VERSION
from analyzers.protocol import Case, Options
from analyzers.radiograph.lung_fields import why_no_fields
from analyzers.radiograph.reading import check_matrix_size, rgb_to_grey
from analyzers.radiograph.scoring import picture_input
from analyzers.radiograph.selection import choose_chests
from analyzers.radiograph.voi_lut import stretch_contrast
from parenchyma.training.labels import LabelledCase
from parenchyma.training.model_folder import content_digest

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_PICTURE_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")


@dataclass(frozen=True)
class Sample:
    input: Tensor  # float32 (channels, *shape), as the model's `InputSpec` says
    measurements: Mapping[str, float] = field(default_factory=dict)  # of a pair: fsad_pct, emphysema_pct


@dataclass(frozen=True)
class CachedCase:
    """A preprocessed case. Its input stays on disk, because a cohort of volumes does not fit in memory."""

    row: LabelledCase
    file: Path  # named by a hash of the case's content and of the preprocessing settings
    measurements: Mapping[str, float]

    def load(self) -> Tensor:
        return load_file(self.file)["input"]


@dataclass(frozen=True)
class DeclinedCase:
    row: LabelledCase
    reason: str


def cached_samples(
    rows: Iterable[LabelledCase], spec: InputSpec, options: Options, cache: Path
) -> Iterator[CachedCase | DeclinedCase]:
    """Yield each row's case, preprocessing it only if the `cache` folder does not have it yet."""
    for row in rows:
        key = [VERSION, spec.model_dump_json(), options.force, *map(content_digest, row.paths)]
        file = cache / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.safetensors"
        try:
            yield _read_cache_file(row, file)
        except (FileNotFoundError, SafetensorError):
            write_atomically(file, _make_cache_file(row, spec, options))
            yield _read_cache_file(row, file)


def _make_cache_file(row: LabelledCase, spec: InputSpec, options: Options) -> bytes:
    try:
        sample = load_sample(row.paths, spec, options)
    except (UnfitInputError, NotApplicableError) as error:
        return save({}, {"declined": str(error)})
    metadata = {"measurements": json.dumps({**sample.measurements})}
    return save({"input": sample.input.cpu().contiguous()}, metadata)


def _read_cache_file(row: LabelledCase, file: Path) -> CachedCase | DeclinedCase:
    with safe_open(file, "pt") as content:
        metadata = content.metadata()
    if "declined" in metadata:
        return DeclinedCase(row, metadata["declined"])
    return CachedCase(row, file, json.loads(metadata["measurements"]))


def load_sample(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Read and preprocess one case, or raise `UnfitInputError` or `NotApplicableError`."""
    if spec.kind == "ct":
        return load_volume(paths, spec, options)
    if spec.kind != "radiograph":
        return load_pair(paths, spec, options)
    if len(paths) != 1:
        raise UnfitInputError("The case is a pair, and this model takes one radiograph.")
    return Sample(picture_input(load_radiograph(paths[0], spec), spec)[0])


def is_picture_file(path: Path) -> bool:
    return path.suffix.lower() in _PICTURE_SUFFIXES and not path.is_dir()


def is_prm_file(paths: Sequence[Path], spec: InputSpec) -> bool:
    """Return whether a case is a precomputed response map, which needs no segmentation or registration."""
    return spec.kind == "prm" and len(paths) == 1 and is_volume_file(paths[0])


def load_volume(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Preprocess the inspiration that `lung_density` would choose."""
    case, scans = _find_chest_scans(paths, options)
    inspiration = prepare(choose_inspiration(scans, force=options.force), INSPIRATION, case)
    return Sample(volume_input(inspiration, spec).values.cpu())


def load_pair(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Preprocess the pair that `copd_prm` would choose, or a precomputed response map."""
    if is_prm_file(paths, spec):
        labels, grid = _read_prm(paths[0])
        input = prm_input(PRM_INPUT_VALUES[labels], grid, spec)
        return Sample(input.values, _disease_percentages(labels[labels > 0]))
    pair = measure_pair(paths, options)
    classes = pair.response.classes.cpu().numpy()
    return Sample(pair_input(pair, spec).values.cpu(), _disease_percentages(classes))


def measure_pair(paths: Sequence[Path], options: Options) -> MeasuredPair:
    case, scans = _find_chest_scans(paths, options)
    choice = choose_pair(scans, force=options.force)
    inspiration, expiration = (prepare(choice, role, case) for role in (INSPIRATION, EXPIRATION))
    return MeasuredPair.of(inspiration, expiration, align(inspiration, expiration, choice, case).aligned)


def load_radiograph(path: Path, spec: InputSpec) -> Floats:
    """Return an upright picture in 0..1. DICOM gets the node's checks; a picture, only that of its fields."""
    if is_picture_file(path):
        picture = _read_picture(path)
        if spec.within_lung_fields and (reason := why_no_fields(picture)):
            raise UnfitInputError(reason)
        return picture
    try:
        study = _only_study([path])
        chests = choose_chests(study, spec.accepted_views, needs_fields=spec.within_lung_fields).chests
    except NotApplicableError as error:
        raise UnfitInputError(str(error)) from error
    if len(chests) > 1:
        raise UnfitInputError(f"The study has {len(chests)} frontal chests: give the file of one.")
    return chests[0].picture


def _find_chest_scans(paths: Sequence[Path], options: Options) -> tuple[Case, ChestScans]:
    case = Case(_only_study(paths), options, on_stage=lambda stage: None)
    try:
        return case, require_chest_scans(case)
    except NotApplicableError as error:
        raise UnfitInputError(str(error)) from error


def _only_study(paths: Sequence[Path]) -> Study:
    (study,) = open_one_study(paths).studies
    if study.conflict:
        raise UnfitInputError(study.conflict)
    return study


def _read_prm(path: Path) -> tuple[Labels, Grid]:
    from analyzers.volume_files import read_values  # SimpleITK is slow to import

    values, grid = read_values(path)
    is_in_range = values.min() == 0 < values.max() < prm.CLASS_COUNT
    if not is_in_range or ((labels := values.astype(np.uint8)) != values).any():
        raise UnfitInputError(
            f"{path.name} is not a response map, which has labels from 1 to 4 on a background of 0. "
            "For CT, give both the inspiration and the expiration."
        )
    return labels, grid


def _disease_percentages(classes: Labels) -> dict[str, float]:
    counts = np.bincount(classes, minlength=prm.CLASS_COUNT).astype(float)
    percentages = class_percentages(counts, measures.PRM_SHARES)
    return {measure.key: float(percentages[measure]) for measure in (measures.FSAD, measures.EMPHYSEMA)}


def _read_picture(path: Path) -> Floats:
    try:
        with Image.open(path, formats=_PICTURE_FORMATS) as image:
            check_matrix_size(path, image.height, image.width)
            words = _grey_pixels(path, ImageOps.exif_transpose(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or not a picture"
        raise UnfitInputError(file_message(path, f"cannot be read: {cause}")) from error
    if words.min() == words.max():
        raise UnfitInputError(file_message(path, "is blank"))
    return stretch_contrast(words)


def _grey_pixels(path: Path, image: Image.Image) -> PixelWords:
    if image.mode in ("I", "F"):
        raise UnfitInputError(file_message(path, "has 32-bit pixels: save it with 8 or 16 bits"))
    if image.mode == "L" or image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)
    return rgb_to_grey(path, np.asarray(image.convert("RGB")))
