"""A stand-in for a GPU: a torch dispatch mode that marks tensors as being on a device, and counts transfers.

The device is "cpu:0", which torch tells apart from "cpu". Its tensors wrap ordinary ones, so the arithmetic
is the CPU's. As with CUDA, numpy cannot read them, and no operation may mix them with tensors on the host.
"""

import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import analyzers

DEVICE = torch.device("cpu", 0)
SOURCE = str(Path(analyzers.__file__).parent)
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}  # CUDA copies the indices first
WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class MixedDevicesError(AssertionError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        marked = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        marked.wrapped = values
        return marked

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise MixedDevicesError(f"{operation} got a tensor of the device after the analysis.")

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, values):
        return torch.tensor(values, dtype=self.dtype).to(DEVICE)


class MarkedDevice(TorchDispatchMode):
    """Each counter is keyed by the innermost function of `analyzers`, as "module.function"."""

    def __init__(self):
        super().__init__()
        self.operations = 0
        self.syncs, self.uploads, self.uploaded_bytes, self.downloaded_bytes = (Counter() for _ in range(4))
        self.host_seconds = 0.0  # in the operations that involve the host

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # torch would otherwise import its compiler, which takes seconds

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        marked = {id(each.wrapped): each for each in tensors if isinstance(each, OnDevice)}
        target = args[0].device if name == "copy_" else kwargs.get("device") or (DEVICE if marked else None)
        is_on_device = target == DEVICE
        if marked or is_on_device:
            self._count(operation, name, args, tensors, is_on_device)
        args, kwargs = tree_map_only(OnDevice, lambda each: each.wrapped, (args, kwargs))
        started = time.perf_counter()
        result = operation(*args, **kwargs)
        if not is_on_device:
            self.host_seconds += time.perf_counter() - started
        else:
            result = tree_map_only(
                torch.Tensor, lambda each: marked[id(each)] if id(each) in marked else OnDevice(each), result
            )
        return result

    def _count(self, operation, name, args, tensors, is_on_device):
        self.operations += not operation.is_view
        on_host = [each for each in tensors if not isinstance(each, OnDevice) and each.dim()]
        if not is_on_device and name in ("_to_copy", "copy_"):
            self.syncs[_caller()] += 1
            self.downloaded_bytes[_caller()] += tensors[-1].nbytes
        elif on_host:
            takes_indices = name in TAKE_HOST_INDICES and all(
                isinstance(each, OnDevice) or not each.dim() for each in args[:3:2] if torch.is_tensor(each)
            )
            if name not in ("_to_copy", "copy_") and not takes_indices:
                raise MixedDevicesError(f"{operation} in {_caller()} mixes the device and the host.")
            self.uploads[_caller()] += 1
            self.uploaded_bytes[_caller()] += sum(each.nbytes for each in on_host)
        elif name in TAKE_HOST_INDICES:
            if any(each is not None and each.dtype == torch.bool for each in args[1]):
                self.syncs[_caller()] += 1
        elif WAITING_TAGS.intersection(operation.tags) or name.startswith(("linalg_", "_linalg_")):
            self.syncs[_caller()] += name != "linalg_vector_norm"


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(SOURCE):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}" if frame else "elsewhere"


@contextmanager
def on_marked_device():
    """Make the marked device the one that every analysis chooses."""
    with ExitStack() as stack:
        for module in ("ct.scans", "ct.spaced_slices", "models.inference"):
            stack.enter_context(patch(f"analyzers.{module}.choose_device", lambda name: DEVICE))
        # Moving a network must replace its parameters, as their class changes.
        stack.enter_context(patch("torch.__future__._overwrite_module_params_on_conversion", True))
        yield stack.enter_context(MarkedDevice())
