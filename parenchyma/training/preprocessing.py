"""What the networks are given. Training and inference share this preprocessing."""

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
from analyzers.ct.scores import (
    PAPER_CODES,
    pair_input,
    prm_input,
    volume_input,
)
from analyzers.ct.selection import choose_inspiration, choose_pair
from analyzers.dicom.decoding import PixelWords
from analyzers.dicom.paths import file_message
from analyzers.dicom.studies import Study, is_volume_file, search_paths
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Floats, Grid, Labels
from analyzers.models.card import InputSpec
from analyzers.output import write_atomically
from analyzers.product import VERSION
from analyzers.protocol import Case, Options
from analyzers.radiograph.reading import check_size, to_grey
from analyzers.radiograph.scoring import picture_input
from analyzers.radiograph.selection import choose_chests
from analyzers.radiograph.voi_lut import stretched
from parenchyma.training.labels import LabelledCase
from parenchyma.training.model_folder import content_digest


@dataclass(frozen=True)
class Sample:
    input: Tensor  # float32 (channels, *shape), as the model's `InputSpec` says
    measurements: Mapping[str, float] = field(default_factory=dict)  # of a pair: fsad_pct, emphysema_pct


# MERGED: Preprocessed cases on disk, so that a pair is registered once for any number of runs.


@dataclass(frozen=True)
class CachedCase:
    """A case whose input waits on disk, since a cohort of volumes does not fit in memory."""

    row: LabelledCase
    file: Path  # named after the case's content and its preprocessing
    measurements: Mapping[str, float]

    def load(self) -> Tensor:
        return load_file(self.file)["input"]


@dataclass(frozen=True)
class DeclinedCase:
    row: LabelledCase
    reason: str


def cached_samples(
    rows: Iterable[LabelledCase], spec: InputSpec, options: Options, folder: Path
) -> Iterator[CachedCase | DeclinedCase]:
    """Yield each row's outcome in turn, preprocessing only what `folder` does not hold yet."""
    for row in rows:
        key = [VERSION, spec.model_dump_json(), options.force, *map(content_digest, row.paths)]
        file = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.safetensors"
        try:
            yield _read(row, file)
        except (FileNotFoundError, SafetensorError):
            write_atomically(file, _preprocessed(row, spec, options))
            yield _read(row, file)


def _preprocessed(row: LabelledCase, spec: InputSpec, options: Options) -> bytes:
    try:
        sample = load_sample(row.paths, spec, options)
    except (UnfitInputError, NotApplicableError) as refusal:
        return save({}, {"declined": str(refusal)})
    return save(
        {"input": sample.input.cpu().contiguous()}, {"measurements": json.dumps({**sample.measurements})}
    )


def _read(row: LabelledCase, file: Path) -> CachedCase | DeclinedCase:
    with safe_open(file, "pt") as content:
        notes = content.metadata()
    if "declined" in notes:
        return DeclinedCase(row, notes["declined"])
    return CachedCase(row, file, json.loads(notes["measurements"]))


# MERGED: From a labelled case's files to a network's input, by the path that an analysis takes.


def load_sample(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Read and preprocess one case, or raise one of `analyzers.errors`."""
    if spec.kind == "ct":
        return load_volume(paths, spec, options)
    if spec.kind != "radiograph":
        return load_pair(paths, spec, options)
    if len(paths) != 1:
        raise UnfitInputError("The case is a pair, and this model takes one radiograph.")
    return Sample(picture_input(load_radiograph(paths[0], spec), spec)[0])


# MERGED: The chest scans behind a row of labels, examined as an analysis would.


def open_case(paths: Sequence[Path], options: Options) -> tuple[Case, ChestScans]:
    study = _nifti_study(paths) if any(map(is_volume_file, paths)) else _dicom_study(paths)
    if study.conflict:
        raise UnfitInputError(study.conflict)
    case = Case(study, options, on_stage=lambda stage: None)
    try:
        return case, require_chest_scans(case)
    except NotApplicableError as error:
        raise UnfitInputError(str(error)) from error


def _nifti_study(paths: Sequence[Path]) -> Study:
    if not all(map(is_volume_file, paths)):
        raise UnfitInputError("The case mixes NIfTI and DICOM. Give both phases in one form.")
    return Study.of_nifti(*paths)


def _dicom_study(paths: Sequence[Path]) -> Study:
    found = search_paths(paths)
    if not found.studies:
        raise UnfitInputError(" ".join(["No DICOM study was found.", *list(found.unreadable.values())[:1]]))
    if len(found.studies) > 1:
        raise UnfitInputError(f"The case holds {len(found.studies)} studies. Give each a row of its own.")
    return found.studies[0]


# MERGED: The eight inputs of 3D-cPRM (Ho et al. 2021), from a registered pair.


def load_pair(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Take the pair that `copd_prm` would, or decline as it would. One NIfTI file is a ready PRM."""
    if spec.kind == "prm" and len(paths) == 1 and is_volume_file(paths[0]):
        labels, grid = _read_prm(paths[0])
        return Sample(prm_input(PAPER_CODES[labels], grid, spec).values, _shares(labels[labels > 0]))
    pair = measure_pair(paths, options)
    return Sample(pair_input(pair, spec).values, _shares(pair.response.classes))


def measure_pair(paths: Sequence[Path], options: Options) -> MeasuredPair:
    case, found = open_case(paths, options)
    choice = choose_pair(found, force=options.force)
    inspiration, expiration = (prepare(choice, role, case) for role in (INSPIRATION, EXPIRATION))
    return MeasuredPair.of(inspiration, expiration, align(inspiration, expiration, choice, case).aligned)


def _read_prm(path: Path) -> tuple[Labels, Grid]:
    from analyzers.volume_files import read_values  # SimpleITK is slow to import

    values, grid = read_values(path)
    if (
        not (values.min() == 0 < values.max() < prm.CLASS_COUNT)
        or ((labels := values.astype(np.uint8)) != values).any()
    ):
        raise UnfitInputError(
            f"{path.name} is not a response map, whose labels are 1 to 4 with 0 around them. "
            "For CT, give both the inspiration and the expiration."
        )
    return labels, grid


def _shares(classes: Labels) -> dict[str, float]:
    shares = class_percentages(
        np.bincount(classes, minlength=prm.CLASS_COUNT).astype(float), measures.PRM_SHARES
    )
    return {measure.key: float(shares[measure]) for measure in (measures.FSAD, measures.EMPHYSEMA)}


# MERGED: VoxResNet's input: the lungs of one inspiratory CT.


def load_volume(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Take the inspiration that `lung_density` would, from DICOM or NIfTI, or decline as it would."""
    case, found = open_case(paths, options)
    inspiration = prepare(choose_inspiration(found, force=options.force), INSPIRATION, case)
    return Sample(volume_input(inspiration, spec).values)


# MERGED: A labelled case's radiograph, for training and evaluation.


_FORMATS_BY_SUFFIX = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".bmp": "BMP",
}


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _FORMATS_BY_SUFFIX and not path.is_dir()


def load_radiograph(path: Path, spec: InputSpec) -> Floats:
    """Return the upright picture from 0 to 1. DICOM is judged as in service; a picture file is trusted."""
    if is_picture(path):
        return read_picture(path)
    found = search_paths([path])
    if len(found.studies) > 1:
        raise UnfitInputError(f"The folder holds {len(found.studies)} studies, and a case is one.")
    if not found.studies:
        raise UnfitInputError(next(iter(found.unreadable.values()), "The folder holds no radiograph."))
    [study] = found.studies
    if study.conflict:
        raise UnfitInputError(study.conflict)
    try:
        chests = choose_chests(study, spec.accepted_views).chests
    except NotApplicableError as error:
        raise UnfitInputError(str(error)) from error
    if len(chests) > 1:
        raise UnfitInputError(f"The study has {len(chests)} frontal chests: name the file of one.")
    return chests[0].picture


def read_picture(path: Path) -> Floats:
    try:
        with Image.open(path, formats=list(_FORMATS_BY_SUFFIX.values())) as image:
            check_size(path, image.height, image.width)
            words = _grey_words(path, ImageOps.exif_transpose(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or not a picture"
        raise UnfitInputError(file_message(path, f"cannot be read: {cause}")) from error
    if words.min() == words.max():
        raise UnfitInputError(file_message(path, "is blank"))
    return stretched(words)


def _grey_words(path: Path, image: Image.Image) -> PixelWords:
    if image.mode in ("I", "F"):
        raise UnfitInputError(file_message(path, "has 32-bit pixels: save it with 8 or 16 bits"))
    if image.mode == "L" or image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)
    return to_grey(path, np.asarray(image.convert("RGB")))
