"""The eight inputs of 3D-cPRM (Ho et al. 2021), from a registered pair."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from analyzers.ct import measures, prm
from analyzers.ct.phases import prepare
from analyzers.ct.registered_pair import MeasuredPair, align, class_percentages
from analyzers.ct.scans import EXPIRATION, INSPIRATION
from analyzers.ct.selection import choose_pair
from analyzers.dicom.studies import is_volume_file
from analyzers.errors import UnfitInputError
from analyzers.geometry import Grid, Labels, Mask
from analyzers.inputs import Sample
from analyzers.inputs.cases import open_case
from analyzers.inputs.cells import Layer, PlacedInput, lung_input
from analyzers.models.card import InputSpec
from analyzers.protocol import Options

T = TypeVar("T", bound=np.generic)

PAPER_CODES = np.array([0, 8, 32, 64, 8], np.uint8)  # by PRM label
MECHANICS = {
    "jacobian": measures.JACOBIAN,
    "adi": measures.ADI,
    "sri": measures.SRI,
    "air_change": measures.AIR_CHANGE,
}


def pair_input(pair: MeasuredPair, spec: InputSpec) -> PlacedInput:
    """Every input lies on the inspiration, so that its Grad-CAM does too."""
    if spec.kind in MECHANICS:
        in_lung = pair.aligned.in_lung.cpu().numpy()
        layer = _spread(pair.mechanics[MECHANICS[spec.kind]], in_lung)
        return lung_input([layer], in_lung, pair.aligned.grid, spec)
    in_lung, grid, response = pair.inspiration.in_lung, pair.inspiration.cropped.grid, pair.response
    if spec.kind == "prm":
        return _prm_input(_spread(PAPER_CODES[response.standard_classes], in_lung), grid, spec)
    layers: list[Layer] = []
    if spec.kind in ("in", "in_ex"):
        layers.append(_spread(response.inspiration_hu, in_lung))
    if spec.kind in ("ex", "in_ex"):
        layers.append(_spread(response.expiration_hu, in_lung))
    return lung_input(layers, in_lung, grid, spec)


def load_pair(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Take the pair that `copd_prm` would, or decline as it would. One NIfTI file is a ready PRM."""
    if spec.kind == "prm" and len(paths) == 1 and is_volume_file(paths[0]):
        labels, grid = _read_prm(paths[0])
        return Sample(_prm_input(PAPER_CODES[labels], grid, spec).values, _shares(labels[labels > 0]))
    pair = measure_pair(paths, options)
    return Sample(pair_input(pair, spec).values, _shares(pair.response.classes))


def measure_pair(paths: Sequence[Path], options: Options) -> MeasuredPair:
    case, found = open_case(paths, options)
    choice = choose_pair(found, force=options.force)
    inspiration, expiration = (prepare(choice, role, case) for role in (INSPIRATION, EXPIRATION))
    return MeasuredPair.of(inspiration, expiration, align(inspiration, expiration, choice, case).aligned)


def _prm_input(codes: Labels, grid: Grid, spec: InputSpec) -> PlacedInput:
    return lung_input([codes], codes > 0, grid, spec)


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


def _spread(lung_voxels: NDArray[T], in_lung: Mask) -> NDArray[T]:
    layer = np.zeros(in_lung.shape, lung_voxels.dtype)
    layer[in_lung] = lung_voxels
    return layer


def _shares(classes: Labels) -> dict[str, float]:
    shares = class_percentages(
        np.bincount(classes, minlength=prm.CLASS_COUNT).astype(float), measures.PRM_SHARES
    )
    return {measure.key: float(shares[measure]) for measure in (measures.FSAD, measures.EMPHYSEMA)}
