"""Which of a method's models is reported. The three that read labels are DomainBed's
(Gulrajani and Lopez-Paz, ICLR 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import mean

from sfod.comparison.label_free import label_free_scores
from sfod.comparison.runs import Benchmark, Run
from sfod.errors import SfodError, nearest

RULES = {
    "last": "the method's own result, at its own rate",
    "validation": "the best on the held-out fifth of each source",
    "leave_one_out": "the best rate and step on each source in turn, trained without it",
    "oracle": "the best final model on a fifth of the target's labels",
    "label_free": "the best on unlabelled target images",
}


def check_rules(rules: Sequence[str], benchmark: Benchmark) -> None:
    """Refuse a rule that is unknown, or that the benchmark lacks the data for."""
    cfg = benchmark.cfg
    lacking = {
        "validation": not cfg.DATASETS.TRAIN and "labelled sources in DATASETS.TRAIN",
        "leave_one_out": len(cfg.DATASETS.TRAIN) < 2 and "two sources in DATASETS.TRAIN",
        "label_free": not cfg.SFOD.TARGET and "unlabelled images in SFOD.TARGET",
    }
    for rule in rules:
        if rule not in RULES:
            raise SfodError(f"Unknown rule '{rule}'. {nearest(rule, RULES)}")
        if lacking.get(rule):
            raise SfodError(f"The rule '{rule}' needs {lacking[rule]}.")
    if "leave_one_out" in rules and benchmark.trained:
        raise SfodError("The rule 'leave_one_out' cannot start from a model that saw every source.")


@dataclass
class Search:
    """One method and seed, over its trials. Each rule is a method that returns a model's file.

    Whatever some rule chooses on is held out for all of them, so that their figures compare.
    """

    benchmark: Benchmark
    method: str
    seed: int
    trials: int
    rules: Sequence[str]

    @property
    def reported_on(self) -> str:
        """The labelled target images that no rule sees."""
        return self.benchmark.cfg.DATASETS.TEST[0] + "[:80%]" * ("oracle" in self.rules)

    def _runs(self, without: str = "") -> list[Run]:
        part = "[:80%]" * ("validation" in self.rules)
        sources = [name + part for name in self.benchmark.cfg.DATASETS.TRAIN if name != without]
        return [self.benchmark.run(self.method, self.seed, i, sources) for i in range(self.trials)]

    @cached_property
    def runs(self) -> list[Run]:
        return self._runs()

    def _best(self, scores: Sequence[float]) -> str:
        return _models(self.runs)[max(range(len(scores)), key=lambda i: (scores[i], i))]

    def last(self) -> str:
        return self.runs[0].models[-1]

    def validation(self) -> str:
        parts = [f"{name}[80%:]" for name in self.benchmark.cfg.DATASETS.TRAIN]
        score = self.benchmark.score
        return self._best(
            [mean(score(m, part, "train") for part in parts) for m in _models(self.runs)]
        )

    def leave_one_out(self) -> str:
        by_source = [
            [
                self.benchmark.score(model, name, "train")
                for model in _models(self._runs(without=name))
            ]
            for name in self.benchmark.cfg.DATASETS.TRAIN
        ]
        return self._best([mean(scores) for scores in zip(*by_source)])

    def oracle(self) -> str:
        part = f"{self.benchmark.cfg.DATASETS.TEST[0]}[80%:]"
        finals = (run.models[-1] for run in self.runs)
        return max(finals, key=lambda model: self.benchmark.score(model, part))

    def label_free(self) -> str:
        models, cfg = _models(self.runs), self.benchmark.cfg
        return self._best(
            self.benchmark.remembered(models, "", lambda: label_free_scores(cfg, models))
        )


def _models(runs: Sequence[Run]) -> list[str]:
    return [model for run in runs for model in run.models]
