"""Analyzers that misbehave on request."""

import os
import time
from pathlib import Path

import numpy as np
from pydicom import dcmread
from pydicom.uid import DigitalXRayImageStorageForPresentation

from analyzers.devices import choose_device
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


NO_KERNEL = "no kernel image is available for execution on the device"


def patch_gpu(fault_file, patch=setattr, gpus=1):
    """Make torch find a GPU. Its tensors are really on the CPU, and it fails while `fault_file` exists."""
    import torch

    ones = torch.ones

    def ones_on_gpu(*size, device=None, **options):
        if str(device).startswith("cuda") and fault_file.exists():
            raise torch.AcceleratorError(f"CUDA error: {NO_KERNEL}\nCompile with `TORCH_USE_CUDA_DSA`.")
        return ones(*size, **options)

    patch(torch.cuda, "is_available", lambda: True)
    patch(torch.cuda, "device_count", lambda: gpus)
    patch(torch.cuda, "set_device", lambda device: None)
    patch(torch, "ones", ones_on_gpu)


class OnPatchedGpu(Scripted):
    """Patches torch in each worker, as the worker unpickles it."""

    def __init__(self, fault_file, gpus=1):
        super().__init__()
        self._fault_file, self._gpus = fault_file, gpus

    def __setstate__(self, state):
        vars(self).update(state)
        patch_gpu(self._fault_file, gpus=self._gpus)


class NamesItsGpu(OnPatchedGpu):
    """Leaves a file named after its device, and waits until two workers have done so."""

    def run(self, case):
        folder = self._fault_file.parent
        (folder / f"device {choose_device(case.options.device)} {os.getpid()}").touch()
        while len(list(folder.glob("device *"))) < 2:
            time.sleep(0.02)
        raise UnfitInputError("Nothing was analysed.")


class FailingScore(tiny.TinySingle):
    """Measures a series, and runs out of GPU memory in the real score stage."""

    fallback_for = None

    def __init__(self, pids_file):
        self._pids_file = pids_file

    def run(self, case):
        from analyzers.ct.scores import with_scores

        return [with_scores(result, {"copd": self._make_input}, case) for result in super().run(case)]

    def _make_input(self, spec):
        import torch

        with self._pids_file.open("a") as pids:
            print(os.getpid(), file=pids)
        raise torch.OutOfMemoryError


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
