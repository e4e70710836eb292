"""A stand-in for a GPU, which runs on the CPU and raises where CUDA would.

A tensor that is sent to "cuda" is copied, and its storage is remembered as living on the GPU. The
result of any operation with such an operand lives there too. Autocast for "cuda" becomes the CPU's.
Timing, memory, NCCL and the CUDA kernels themselves are not simulated.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)

# These take operands on different devices, and their result follows the first.
_CROSS_DEVICE = {
    *("copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "backward", "__deepcopy__"),
    "_has_compatible_shallow_copy_type",
}
_NO_INTEGER_KERNEL = {
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "einsum", "tensordot", "linear", "conv2d"),
    *("avg_pool2d", "adaptive_avg_pool2d", "max_pool2d", "adaptive_max_pool2d", "interpolate"),
}


class CudaError(AssertionError):
    """What a GPU would have refused."""


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):  # not dicts, such as the large memo of a deep copy
        for item in value:
            yield from _tensors(item)


def _storage(tensor):
    """Python's own weak references to a storage die too early in PyTorch 2.9."""
    return StorageWeakRef(tensor.untyped_storage())


def _names_gpu(device):
    return torch.device(device).type == "cuda"


class _Rules(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.storages = set()
        self.operations = 0  # that ran on the simulated GPU

    def on_gpu(self, tensor):
        return tensor.layout == torch.strided and _storage(tensor) in self.storages

    def place(self, result, gpu):
        if gpu:
            self.operations += 1
            self.storages.update(map(_storage, _tensors(result)))
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.read_attribute(function, args[0])
        if name in ("__set__", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.transfer(name, function, args, kwargs)
        gpu = self.check(name, args, kwargs)
        if kwargs.get("device") is None:
            return self.place(function(*args, **kwargs), gpu)
        result = function(*args, **kwargs | {"device": "cpu"})
        return self.place(
            result.clone() if name == "as_tensor" else result, _names_gpu(kwargs["device"])
        )

    def read_attribute(self, getter, tensor):
        name, gpu = getattr(getter.__self__, "__name__", ""), self.on_gpu(tensor)
        if gpu and name in ("device", "is_cuda", "is_cpu"):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        return self.place(getter(tensor), gpu and name == "grad")

    def transfer(self, name, function, args, kwargs):
        tensor, *options = args
        gpu = self.on_gpu(tensor) if name in ("to", "type_as") else name == "cuda"
        if kwargs.get("device") is not None:
            gpu, kwargs["device"] = _names_gpu(kwargs["device"]), "cpu"
        if options and isinstance(options[0], torch.Tensor):
            gpu = self.on_gpu(options[0])
        elif options and isinstance(options[0], str | torch.device):
            gpu, options[0] = _names_gpu(options[0]), "cpu"
        result = function(tensor, *options, **kwargs) if name in ("to", "type_as") else tensor
        return self.place(result if gpu == self.on_gpu(tensor) else result.clone(), gpu)

    def check(self, name, args, kwargs):
        """Raise if CUDA would. Returns whether the result is on the GPU."""
        operands = list(_tensors([*args, *kwargs.values()]))
        on_host = [tensor for tensor in operands if not self.on_gpu(tensor)]
        if len(on_host) == len(operands):
            return False
        if name in _CROSS_DEVICE:
            return self.on_gpu(operands[0])
        if name in ("numpy", "__array__"):
            raise CudaError("NumPy cannot read a tensor on the GPU")
        if name in ("__getitem__", "__setitem__"):
            return self.check_indexing(*args)
        changes_host = name.endswith("_") and name[0] != "_" and not self.on_gpu(operands[0])
        if changes_host or any(x.dim() or name in ("cat", "stack") for x in on_host):
            raise CudaError(f"{name} has operands on the CPU and on the GPU")
        nearest = name == "interpolate" and kwargs.get("mode", "nearest").startswith("nearest")
        if name in _NO_INTEGER_KERNEL and not (operands[0].is_floating_point() or nearest):
            raise CudaError(f"{name} has no CUDA kernel for {operands[0].dtype}")
        return True

    def check_indexing(self, tensor, index, value=None):
        indices = [x for x in _tensors(index) if x.dim()]
        if not self.on_gpu(tensor) and any(map(self.on_gpu, indices)):
            raise CudaError("a tensor on the CPU has an index on the GPU")
        if indices and any(
            x.dim() and self.on_gpu(x) != self.on_gpu(tensor) for x in _tensors(value)
        ):
            raise CudaError("an indexed assignment has its value on another device")
        return self.on_gpu(tensor)


@contextmanager
def simulated_cuda():
    """Within this, PyTorch seems to have a GPU with bfloat16, and sfod uses it by default."""
    autocast = torch.autocast.__init__

    def cpu_autocast(self, device_type, *arguments, **options):
        autocast(self, "cpu", *arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.is_available", lambda: True))
        # Optimisers would ask the real driver whether a CUDA graph is being captured.
        stack.enter_context(mock.patch("torch.accelerator.current_accelerator", lambda **_: None))
        stack.enter_context(mock.patch("torch.cuda.is_bf16_supported", lambda **_: True))
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", cpu_autocast))
        rules = stack.enter_context(_Rules())
        yield
    assert rules.operations, "nothing ran on the simulated GPU"
