"""`sfod compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from sfod.api.inputs import Config, Overrides, Pathlike, pairs
from sfod.api.processes import in_processes
from sfod.comparison import table
from sfod.comparison.rules import Search, check_rules
from sfod.comparison.runs import Benchmark
from sfod.config.checks import refuse
from sfod.config.merge import parse_pairs
from sfod.engine.output_folder import claim, reporting
from sfod.errors import SfodError
from sfod.progress import console, show


@in_processes
@reporting()
def compare(
    config_file: Config,
    methods: Sequence[str],
    output: Pathlike,
    *,
    seeds: int = 3,
    rules: Sequence[str] = ("last",),
    trials: int = 1,
    checkpoints: int = 4,
    classes: Sequence[str] | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Run each method under each seed, and report the model that each rule chooses.

    Finished runs and scores in `output` are kept, so calling it again continues.

    Args:
        config_file: the benchmark: a model, its weights, `DATASETS.TRAIN`, `SFOD.TARGET` and
            `DATASETS.TEST`. Each method gets only the data that it is allowed.
        trials: learning rates for each seed: the recipe's, then random ones within √10 of it.
        checkpoints: models along each run, for the rules that choose a step.

    Returns:
        The content of comparison.json.
    """
    if min(seeds, trials, checkpoints, len(methods), len(rules)) < 1:
        raise SfodError("A comparison needs at least one method, seed, rule, trial and checkpoint.")
    own_keys = ["SEED", "OUTPUT_DIR", "SFOD.RECIPE", "SFOD.KEEP_PERIOD", "TEST.EVAL_PERIOD"]
    refuse(parse_pairs(pairs(overrides)), own_keys, "a comparison sets it for each run")
    kept = checkpoints if set(rules) - {"last", "oracle"} else 1
    benchmark = Benchmark(config_file, pairs(overrides, classes), Path(output), kept)
    check_rules(rules, benchmark)
    for method in methods:
        benchmark.config(method)  # a mistyped name fails now, not hours in
    with claim(Path(output)):
        return _compare(benchmark, methods, seeds, rules, trials)


def _compare(
    benchmark: Benchmark, methods: Sequence[str], seeds: int, rules: Sequence[str], trials: int
) -> dict[str, Any]:
    rows, output = [], benchmark.folder
    for method in dict.fromkeys(methods):
        searches = [Search(benchmark, method, seed, trials, rules) for seed in range(seeds)]
        dataset, seconds = searches[0].reported_on, [s.runs[0].seconds for s in searches]
        for rule in rules:
            models = [getattr(search, rule)() for search in searches]
            scores = [benchmark.score(model, dataset) for model in models]
            row = {"method": method, "rule": rule, "scores": scores}
            rows.append(row | {"seconds": seconds, "models": models})
    comparison = {"dataset": dataset, "metric": benchmark.metric, "rows": rows}
    if comm.is_main_process():
        table.write(output, comparison)
    show(dataset, table.table(comparison))
    console.print(f"\nTable and plot: {Path(output, 'comparison.md')}, comparison.png")
    return comparison
