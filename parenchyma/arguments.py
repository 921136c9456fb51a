"""Checks the arguments of `parenchyma.analyze`, and turns images in memory into files."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from analyzers.devices import NoGpuError, check_device_name, retest_device
from analyzers.dicom.studies import is_volume_file
from analyzers.errors import UnfitInputError
from analyzers.thresholds import Thresholds
from node.config import Config, load_config_for_analysis
from parenchyma.csv_input import CsvError
from parenchyma.manifest import SUFFIXES, ManifestRow, read_manifest

_PATH_OR_IMAGE = "a path, a SimpleITK image or a nibabel NIfTI image"


class ArgumentError(ValueError):
    """An argument has a wrong value, or contradicts another."""

    def __init__(self, arguments: str | Iterable[str], problem: str) -> None:
        self.arguments = (arguments,) if isinstance(arguments, str) else tuple(arguments)
        self.problem = problem
        super().__init__(self.arguments, problem)

    def __str__(self) -> str:
        return f"{' and '.join(self.arguments)}: {self.problem}"


class NoStudyError(ArgumentError):
    """The paths exist, but hold no readable DICOM image."""

    advice = ""  # what to do about the files that are there


def as_path(argument: str, value: object, expected: str = "a path") -> Path:
    if not isinstance(value, str | PathLike):
        raise _wrong_type(argument, value, expected)
    if not fspath(value):  # Path("") is the working directory
        raise ArgumentError(argument, "The path is empty.")
    return Path(value)


def output_path(value: object) -> Path:
    path = as_path("out", value)
    if not (nearest := next(each for each in (path, *path.parents) if each.exists())).is_dir():
        raise ArgumentError("out", f"{nearest} is a file. Give a folder.")
    return path


def check_flags(**flags: object) -> None:
    """A text such as "no" is true in Python, and must not switch `force` on."""
    for argument, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise _wrong_type(argument, value, "True or False")


def read_config(value: object) -> Config:
    if value is None:
        return Config()
    if (path := _existing_path("config", value)).is_dir():
        raise ArgumentError("config", f"{path} is a folder. Give a YAML file.")
    return load_config_for_analysis(path)


def checked_device(device: object) -> str:
    if not isinstance(device, str):
        raise _wrong_type("device", device, "a string")
    try:
        retest_device(check_device_name(device))
    except (ValueError, NoGpuError) as error:
        raise ArgumentError("device", str(error)) from error
    return str(device)


def checked_thresholds(defaults: Thresholds, **thresholds_hu: Any) -> Thresholds:
    given = {argument: hu for argument, hu in thresholds_hu.items() if hu is not None}
    for argument, hu in given.items():
        if not isinstance(hu, Real):
            raise _wrong_type(argument, hu, "a number of HU")
        if not float(hu).is_integer():
            raise ArgumentError(argument, f"The threshold is {hu} HU; it must be a whole number.")
    try:
        return Thresholds(**vars(defaults) | {argument: int(hu) for argument, hu in given.items()})
    except ValueError as error:
        raise ArgumentError(given, str(error)) from error


def checked_workers(value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise _wrong_type("workers", value, "a whole number")
    if int(value) < 1:
        raise ArgumentError("workers", f"{value} is too few. Give 1 or more.")
    return int(value)


def checked_shard(value: object, out: Path | None) -> tuple[int, int]:
    if value is None:
        return 1, 1
    if not isinstance(value, str):
        raise _wrong_type("shard", value, 'a string, such as "2/8"')
    if not (parts := re.fullmatch(r"(\d{1,6})/(\d{1,6})", value)) or not 1 <= int(parts[1]) <= int(parts[2]):
        raise ArgumentError("shard", f"{value!r} is not K/N, with K from 1 to N.")
    if out is None:
        raise ArgumentError(["shard", "out"], "Give the folder that the shards share.")
    return int(parts[1]), int(parts[2])


def manifest_rows(paths: Sequence[Path], series_and_masks: Collection[str]) -> list[ManifestRow]:
    """Return the rows of a manifest, if that is the only path. Among scans, a CSV file is just skipped."""
    if len(paths) != 1 or paths[0].suffix.lower() not in SUFFIXES or paths[0].is_dir():
        return []
    if series_and_masks:
        raise ArgumentError(series_and_masks, "With a manifest, give this in a column of the manifest.")
    try:
        return read_manifest(paths[0])
    except CsvError as error:
        raise ArgumentError("scans", str(error)) from error


class InputFiles:
    """Finds the file for each argument that is a scan or a mask.

    An image in memory is written to `folder`, and then read like any other volume file.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[int, Path] = {}  # by the image's id, so an image given twice is one file

    def scans(self, value: object) -> list[Path]:
        if not isinstance(value, list | tuple | Iterator):
            return [] if value is None else [self._path("scans", value, "scan")]
        return [self._path(f"scans[{at}]", each, f"scan-{at + 1}") for at, each in enumerate(list(value))]

    def series(self, role: str, value: object) -> str:
        """Return what `Options.series` takes: a series' number, description or UID, or a file's path."""
        if isinstance(value, Integral) and not isinstance(value, bool):
            return str(value)
        if isinstance(value, str) and value and not is_volume_file(value):
            return value
        if not is_volume_file(path := self._path(role, value, role)):
            raise ArgumentError(role, f"{path} is not a NIfTI, NRRD or MetaImage file. Pass DICOM as scans.")
        return str(path)

    def mask(self, argument: str, value: object) -> Path:
        if not (path := self._path(argument, value, argument)).is_file():
            raise ArgumentError(argument, f"{path} is not a file.")
        return path

    def _path(self, argument: str, value: Any, stem: str) -> Path:
        # Whoever has such an image has imported its library, so neither is imported here.
        sitk, nibabel = sys.modules.get("SimpleITK"), sys.modules.get("nibabel")
        if id(value) in self._written:
            return self._written[id(value)]
        if sitk and isinstance(value, sitk.Image):
            _check_shape(argument, value.GetSize(), value.GetNumberOfComponentsPerPixel() == 1)
            steps_mm = np.reshape(value.GetDirection(), (3, 3)) * value.GetSpacing()
            _check_geometry(argument, np.column_stack([steps_mm, value.GetOrigin()]))
            sitk.WriteImage(_without_metadata(argument, value), path := self._folder / f"{stem}.nrrd")
        elif nibabel and isinstance(value, nibabel.Nifti1Pair):
            shape = value.shape[:3] if np.prod(value.shape[3:]) == 1 else value.shape
            _check_shape(argument, shape, value.get_data_dtype().kind in "iuf")
            _check_geometry(argument, None if value.affine is None else value.affine[:3])
            voxels = value.get_fdata(caching="unchanged", dtype=np.float32)
            copy = nibabel.Nifti1Image(voxels, value.affine, value.header)
            copy.set_data_dtype(np.float32)  # in an integer type, nibabel would rescale the values
            copy.to_filename(path := self._folder / f"{stem}.nii")
        else:
            return _existing_path(argument, value, _PATH_OR_IMAGE)
        return self._written.setdefault(id(value), path)


def _without_metadata(argument: str, image: Any) -> Any:
    """Check what ITK kept of a NIfTI header, then drop all metadata, which can override the geometry."""
    from analyzers.volume_files import check_itk_metadata  # it imports SimpleITK

    try:
        check_itk_metadata(image, "The image's NIfTI file")
    except UnfitInputError as error:
        raise ArgumentError(argument, str(error)) from error
    image = type(image)(image)  # a copy that shares the voxels
    for key in image.GetMetaDataKeys():
        image.EraseMetaData(key)
    return image


def _existing_path(argument: str, value: object, expected: str = "a path") -> Path:
    path = as_path(argument, value, expected)
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileNotFoundError(error.errno, f"{argument}: No such file or folder", value) from error
    return path


def _check_shape(argument: str, shape: tuple[int, ...], is_scalar: bool) -> None:
    if len(shape) != 3 or min(shape) < 2:
        raise ArgumentError(argument, f"The image's size is {' × '.join(map(str, shape))}. Give a 3D image.")
    if not is_scalar:
        raise ArgumentError(argument, "The image has several values in each voxel. Give a scalar image.")


def _check_geometry(argument: str, affine: Any) -> None:
    """An image made from a bare array has a default geometry, which would give wrong volumes and sides."""
    if affine is None or np.array_equal(affine, np.eye(3, 4)):
        raise ArgumentError(
            argument,
            "The image has the default geometry of a bare array: 1 mm voxels, starting at the origin. "
            "Give it the scan's spacing, origin and direction.",
        )


def _wrong_type(argument: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{argument}: Expected {expected}, but got {type(value).__name__}.")
