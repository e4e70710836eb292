"""From parsed options to the function that does the work."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from sfod import api
from sfod.api.scoring import score_predictions
from sfod.cli.check import check
from sfod.demo import demo
from sfod.engine.runtime import keep_freed_memory
from sfod.errors import SfodError


def run(argv: Sequence[str], options: dict[str, Any]) -> int:
    """Run the command `argv[0]`, here or in several processes."""
    processes, machines = options.pop("num_gpus", 1), options.pop("num_machines", 1)
    rank, url = options.pop("machine_rank", 0), options.pop("dist_url", None)
    if min(processes, machines) < 1 or not 0 <= rank < machines:
        raise SfodError("--num-gpus and --num-machines count from 1, and --machine-rank from 0.")
    if machines == 1 and url not in (None, "auto"):
        raise SfodError("--dist-url would have no effect without --num-machines.")
    if processes * machines > 1 and "WORLD_SIZE" not in os.environ:
        return _launch(argv, processes, machines, rank, url)
    keep_freed_memory()
    _COMMANDS[argv[0]](**options)
    return 0


def _launch(argv: Sequence[str], processes: int, machines: int, rank: int, url: str | None) -> int:
    """Run the same command under torchrun."""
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
    sizes = [f"--nnodes={machines}", f"--nproc-per-node={processes}"]
    try:
        torchrun.run(torchrun.parse_args([*sizes, *meeting, "-m", "--", "sfod", *argv]))
    except ChildFailedError:  # the process has said why
        return 1
    except SignalException:  # passed on to the processes, which save
        return 130
    return 0


def _evaluate(predictions: str | None, **options: Any) -> None:
    model = (options["config_file"], options["weights"])
    if predictions and not any(model):
        if options["online"] or options["reset_every"]:
            raise SfodError("--online and --reset-every need a model, not --predictions.")
        names = ("dataset", "output", "classes", "overrides")
        score_predictions(predictions, *(options[name] for name in names))
    elif all(model) and not predictions:
        api.evaluate(**options)
    else:
        raise SfodError("Give either --config-file and --weights, or --predictions.")


_COMMANDS: dict[str, Callable[..., Any]] = {
    "adapt": api.adapt,
    "evaluate": _evaluate,
    "predict": api.predict,
    "suggest": api.suggest,
    "train": api.train,
    "compare": api.compare,
    "demo": demo,
    "check": check,
}
