"""Running a command in several processes, under torchrun."""

import os
import pickle
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import torch
from detectron2.utils import comm
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from sfod.engine.runtime import keep_freed_memory
from sfod.engine.trainer import Interrupted
from sfod.errors import SfodError

_WORKER = "from sfod.api.processes import work; work()"


def in_processes[T](command: Callable[..., T]) -> Callable[..., T]:
    """Gives a command the arguments `num_gpus`, `num_machines`, `machine_rank` and `dist_url`."""

    @wraps(command)
    def call(
        *arguments: Any,
        num_gpus: int = 1,
        num_machines: int = 1,
        machine_rank: int = 0,
        dist_url: str | None = None,
        **options: Any,
    ) -> T:
        if min(num_gpus, num_machines) < 1 or not 0 <= machine_rank < num_machines:
            raise SfodError(
                "--num-gpus and --num-machines count from 1, and --machine-rank from 0."
            )
        if num_machines == 1 and dist_url not in (None, "auto"):
            raise SfodError("--dist-url would have no effect without --num-machines.")
        if num_gpus * num_machines == 1 or "WORLD_SIZE" in os.environ:
            return command(*arguments, **options)
        job = (command.__module__, command.__name__, arguments, options)
        return _launch(job, _torchrun_options(num_gpus, num_machines, machine_rank, dist_url))

    return call


def _torchrun_options(processes: int, machines: int, rank: int, url: str | None) -> list[str]:
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    if machines > 1:
        address = urlsplit(url or "")
        if not (address.hostname and address.port):
            raise SfodError("Several machines need --dist-url tcp://HOST:PORT, naming machine 0.")
        meeting = [
            f"--node-rank={rank}",
            f"--master-addr={address.hostname}",
            f"--master-port={address.port}",
        ]
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // processes, 1)))
    return [f"--nnodes={machines}", f"--nproc-per-node={processes}", *meeting]


def _launch(job: tuple[Any, ...], options: list[str]) -> Any:
    """Hand a job to the processes through a private folder, and fetch its result or its error."""
    with TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(pickle.dumps(job))
        worker = ["--no-python", sys.executable, "-c", _WORKER, folder]
        try:
            torchrun.run(torchrun.parse_args([*options, *worker]))
        except SignalException as stop:  # passed on to the processes, which save
            raise Interrupted("Stopped. Continue with --resume.") from stop
        except ChildFailedError as failure:
            for path in sorted(Path(folder).glob("error*")):
                raise pickle.loads(path.read_bytes()) from None
            raise SfodError("A process has failed. Its error is printed above.") from failure
        return pickle.loads(Path(folder, "result0").read_bytes())


def work() -> None:
    """One process's part of the job that `_launch` left in the folder `sys.argv[1]`."""
    folder, rank = Path(sys.argv[1]), os.environ["LOCAL_RANK"]
    module, name, arguments, options = pickle.loads((folder / "job").read_bytes())
    keep_freed_memory()
    try:
        result = getattr(import_module(module), name)(*arguments, **options)
    except (SfodError, OSError) as error:
        (folder / f"error{rank}").write_bytes(pickle.dumps(error))
        sys.exit(1)
    (folder / f"result{rank}").write_bytes(pickle.dumps(result))
    comm.synchronize()
