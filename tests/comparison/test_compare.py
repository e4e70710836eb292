"""`sfod compare`, and the shares of data sets that its rules need."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, SHRINK, TINY, flat, run, write

import sfod
from sfod.comparison import table
from sfod.comparison.rules import RULES, Search
from sfod.comparison.runs import Run
from sfod.config import training_config
from sfod.data.catalog import open_dataset, target_files
from sfod.evaluation import SCORERS
from sfod.methods import Domains


@pytest.fixture
def pacs(tmp_path):
    """Options for three tiny domains of two classes."""
    random = np.random.default_rng(0)
    for domain in "abc":
        for index in range(16):
            pixels = random.integers(0, 100, (8, 8, 3), np.uint8) + np.uint8(150 * (index % 2))
            write(tmp_path / f"{domain}/{index % 2}/{index}.png", pixels)
    a, b, c = (str(tmp_path / domain) for domain in "abc")
    data = {"DATASETS.TRAIN": [a, b], "DATASETS.TEST": [c], "SFOD.TARGET": [c]}
    return (
        SHRINK
        | data
        | {"MODEL.WEIGHTS": "", "SFOD.CLASSIFIER.NUM_CLASSES": 2, "SOLVER.IMS_PER_BATCH": 4}
    )


PACS = ROOT / "configs/benchmarks/pacs.yaml"


def test_shares_part_a_data_set(pacs):
    (name,) = pacs["SFOD.TARGET"]
    most, rest = (target_files(name + share) for share in ("[:80%]", "[80%:]"))
    assert sorted(most + rest) == target_files(name) and len(most) > len(rest) > 0
    assert [f.file_name for f in open_dataset(name + "[80%:]", "classification").frames()] == rest


def test_every_accumulated_part_holds_each_domain(pacs):
    cfg = training_config(PACS, flat(pacs | {"SFOD.RECIPE": "erm", "SFOD.ACCUMULATE": 2}))
    batch = next(Domains.open(cfg, ["0", "1"]).source.training(4, start=3))
    assert [[record["domain"] for record in batch[part::2]] for part in (0, 1)] == [[0, 1]] * 2


def test_each_rule_reads_only_its_own_scores():
    def train(method, seed, trial, sources):
        return Run([f"{'+'.join(sources)}/{trial}/{step}" for step in (0, 1)], 1.0)

    both = "a[:80%]+b[:80%]"
    scores = {
        (f"{both}/0/0", "a[80%:]"): 1,
        ("a[:80%]/1/0", "b"): 1,
        (f"{both}/1/1", "t[80%:]"): 1,
        (f"{both}/0/0", "t[80%:]"): 9,  # the oracle may not stop early
    }
    cfg = SimpleNamespace(DATASETS=SimpleNamespace(TRAIN=["a", "b"], TEST=["t"]))
    benchmark = SimpleNamespace(cfg=cfg, run=train, score=lambda *key: scores.get(key[:2], 0))
    search = Search(benchmark, "erm", 0, 2, list(RULES))
    chosen = [search.last(), search.validation(), search.leave_one_out(), search.oracle()]
    assert chosen == [f"{both}/{model}" for model in ("0/1", "0/0", "1/0", "1/1")]
    assert search.reported_on == "t[:80%]"


def test_a_comparison_under_every_rule_continues_where_it_stopped(pacs, tmp_path, capsys):
    out = tmp_path / "out"
    options = ["--config-file", PACS, "--output", out, "--rules", ",".join(RULES), *flat(pacs)]
    run("compare", *options, "--methods", "source", "--seeds", 1)
    assert capsys.readouterr().out.count("erm, seed 0") == 3  # on both sources, and without each
    run("compare", *options, "--methods", "source,tent", "--seeds", 1)
    assert "erm, seed 0" not in capsys.readouterr().out
    rows = json.loads((out / "comparison.json").read_text())["rows"]
    assert [(row["method"], row["rule"]) for row in rows] == [
        (m, r) for m in ("source", "tent") for r in RULES
    ]
    assert rows[5]["seconds"] > rows[0]["seconds"] and (out / "comparison.png").exists()
    tent = training_config(Path(rows[5]["models"][0]).with_name("config.yaml"))
    assert not tent.DATASETS.TRAIN and tent.MODEL.WEIGHTS == rows[0]["models"][0]


def test_detectors_compare_without_labels(source, tmp_path):
    data = {
        "SFOD.TARGET": "cityscapes_train",
        "DATASETS.TEST": "cityscapes_val",
        "MODEL.WEIGHTS": source,
    }
    rules = ["last", "label_free"]
    ruin = {
        "SOLVER.BASE_LR": 0.02,
        "SOLVER.MAX_ITER": 8,
        "SFOD.SURVEY_IMAGES": 4,
        "SFOD.SCOPE": "all",
    }
    last, chosen = sfod.compare(
        TINY, ["tent"], tmp_path, seeds=1, rules=rules, checkpoints=8, overrides=data | ruin
    )["rows"]
    assert chosen["scores"] > last["scores"]


def test_mistakes_fail_before_any_run(pacs, tmp_path):
    for methods, rules, message in [
        (["erm", "tnt"], ["last"], "mean tent"),
        (["erm"], ["best"], "Unknown rule"),
    ]:
        with pytest.raises(sfod.SfodError, match=message):
            sfod.compare(PACS, methods, tmp_path / "out", rules=rules, overrides=pacs)
    assert not (tmp_path / "out").exists()


def test_the_table_has_mean_spread_and_cost_and_keeps_names_as_text(tmp_path):
    row = {"method": "a|<b>$.yaml", "rule": "last", "scores": [1, 3], "seconds": [10, 20]}
    table.write(tmp_path, {"dataset": "d", "metric": "mIoU", "rows": [row]})
    assert (
        r"| a\|\<b\>\$.yaml | last | 2.0 ± 1.4 | 2 | 15 |"
        in (tmp_path / "comparison.md").read_text()
    )


def test_h_score():
    scorer = SCORERS["classification"](SimpleNamespace(classes=["a", "b"]))
    figures = scorer.score([(0, 0), (0, -1), (1, 1), (-1, -1), (-1, 0), (-1, 1), (-1, 1)])
    assert figures["h_score"] == pytest.approx(2 * 75 * 25 / 100)


@pytest.mark.usefixtures("shallow")
def test_the_worked_example_on_a_detector(tmp_path, monkeypatch):
    (commands,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/comparing.md").read_text(), re.S)
    train, compare = commands.replace("\\\n", "").replace("--seeds 3", "--seeds 1").splitlines()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    run(*train.split()[1:], *flat(SHRINK), "MODEL.WEIGHTS", "")
    run(*compare.split()[1:], *flat(SHRINK), "--checkpoints", 1)
    rows = json.loads(Path("output/foggy/comparison.json").read_text())["rows"]
    chosen = {row["method"]: torch.load(row["models"][0])["selection"] for row in rows[::2]}
    assert len(rows) == 12 and chosen["mean_teacher"] == "the EMA teacher after step 2 of 2"
    assert chosen["default"].startswith("the source model, unchanged")
