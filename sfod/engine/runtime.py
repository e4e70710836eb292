"""The process around a run: devices, other processes and memory."""

import ctypes
import logging
import os
import platform
import warnings

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from sfod.errors import SfodError

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options
_LARGE_PROCESS_KIB = 4 * 2**20

# iopath's telemetry prints a traceback on the first file access.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)
warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")  # from detectron2
warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="detectron2")
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # likewise


def start(cfg: CfgNode) -> None:
    """Check the device, and join the other processes if torchrun started some."""
    try:
        device = torch.device(cfg.MODEL.DEVICE)
    except RuntimeError as error:
        raise SfodError(
            f"MODEL.DEVICE is '{cfg.MODEL.DEVICE}'. Use cpu, cuda or cuda:N."
        ) from error
    cuda = device.type == "cuda"
    if cuda and not torch.cuda.is_available():
        raise SfodError("MODEL.DEVICE is cuda, but PyTorch sees no GPU. Leave it out, or set cpu.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if cuda:
            _take_own_gpu(device)
        dist.init_process_group("nccl" if cuda else "gloo")
    elif cuda and device.index is not None:
        if device.index >= torch.cuda.device_count():
            raise SfodError(f"MODEL.DEVICE is {device}, but PyTorch sees {_gpus()}.")
        torch.cuda.set_device(device)  # detectron2's own kernels run on the current device
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK


def _gpus() -> str:
    return f"{torch.cuda.device_count()} GPU(s)"


def _take_own_gpu(device: torch.device) -> None:
    if device.index is not None:
        raise SfodError(f"Several processes cannot share {device}. Set MODEL.DEVICE cuda.")
    if (processes := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > torch.cuda.device_count():
        raise SfodError(f"--num-gpus is {processes}, but PyTorch sees {_gpus()}.")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, instead of asking the kernel for fresh pages every layer."""
    if _HAS_GLIBC:
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def limit_kept_memory() -> None:
    """Once the process is large, take further large blocks from the kernel and give them back.

    Kept blocks seldom fit the next step's image size, so they would pile up.
    """
    if _HAS_GLIBC:
        import resource  # which Windows lacks

        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _LARGE_PROCESS_KIB:
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**24)
