"""Analyzers that misbehave on request."""

import os
import time
from pathlib import Path

import numpy as np
from pydicom import dcmread
from pydicom.uid import DigitalXRayImageStorageForPresentation

from analyzers.errors import UnfitInputError
from tests.node import tiny


def ct(study_uid, directive=""):
    return tiny.make_series(study_uid, slices=1, SeriesDescription=directive)


def radiograph(study_uid, directive=""):
    kind = {"SOPClassUID": DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    return [tiny.dose_screen(study_uid, SeriesDescription=directive, **kind)]


class OutOfMemoryError(RuntimeError):
    """As torch names it."""


class Scripted:
    """Does as a SeriesDescription says, then declines with its process and threads as the reason."""

    name, version, fallback_for, series_needed = "scripted", "1", None, 1
    takes, gives = "anything", "nothing"

    def __init__(self, folder=None):
        self._folder, self._has_lost_its_gpu = folder, False

    def accepts(self, instance):
        return instance.modality in ("CT", "DX")

    def run(self, case):
        directive = dcmread(case.study.instances[0].path).SeriesDescription
        if directive == "wait":
            (self._folder / "pid").write_text(str(os.getpid()))
            while Path(self._folder, "wait").exists():
                time.sleep(0.02)
        if directive == "allocate":
            np.empty(2**62, np.uint8)
        self._has_lost_its_gpu |= directive == "lose GPU"
        if self._has_lost_its_gpu:
            raise OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        raise UnfitInputError(f"{os.getpid()} {os.environ.get('OMP_NUM_THREADS')}")


class WholePair(tiny.TinyPair):
    """Declines a pair that lacks a slice, as the real analyzers do, so a slow sender changes no result."""

    def run(self, case):
        if len(case.study.instances) < 2 * tiny.SLICES:
            raise UnfitInputError("Slices are missing.")
        return super().run(case)

    @staticmethod
    def installed(folder):
        environment = tiny.installed(folder)
        (entry_points,) = folder.glob("site/*/entry_points.txt")
        entry_points.write_text(f"[parenchyma.analyzers]\ntiny_pair = {__name__}:WholePair\n")
        return environment | {
            "PYTHONPATH": f"{environment['PYTHONPATH']}{os.pathsep}{Path(__file__).parents[2]}"
        }
