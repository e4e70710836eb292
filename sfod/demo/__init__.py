"""`sfod demo`: the main job from start to finish, on data that it generates."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from sfod.api import train
from sfod.config.checks import TRAINING_KEYS, within
from sfod.config.merge import parse_pairs
from sfod.demo.scenes import write_cityscapes
from sfod.engine.run import MODEL_FILE
from sfod.errors import SfodError
from sfod.progress import console, show

CONFIGS = Path(__file__).parent
_FOG = "foggy_cityscapes_0.02_val"


def demo(
    output: str | None = None,
    seed: int = 0,
    overrides: Sequence[str] = (),
    frames: tuple[int, int] = (400, 150),
) -> dict[str, float]:
    """Train a detector on clear scenes and adapt it to foggy ones. Returns AP50 in fog by model.

    Args:
        frames: how many to generate for training and for scoring.
    """
    parse_pairs(overrides)  # fails now if they are not pairs
    unused = (Path("output", "demo" if n == 1 else f"demo{n}") for n in count(1))
    folder = Path(output) if output else next(path for path in unused if not path.exists())
    if any((folder / part).exists() for part in ("data", "source", "adabn", "adapted")):
        raise SfodError(f"{folder} already holds a demo or other work. Use another output folder.")
    console.print(
        "The demo's street scenes and fog are generated. Its scores say nothing of real data."
    )
    root = folder / "data" / "cityscapes"
    for split, number in zip(("train", "val"), frames):
        write_cityscapes(root, split, number, seed)
    names = [
        f"{kind}_{split}"
        for kind in ("cityscapes", "foggy_cityscapes_0.02")
        for split in ("train", "val")
    ]
    common = ["SEED", seed, "SFOD.DATASETS", {name: {"root": str(root)} for name in names}]
    source = ["MODEL.WEIGHTS", folder / "source" / MODEL_FILE]

    def run(title: str, config: str, name: str, *settings: object) -> dict:
        console.print(f"\n{title}", style="bold blue")
        pairs = [*common, "OUTPUT_DIR", folder / name, *settings]
        for key, value in zip(overrides[::2], overrides[1::2]):
            if name != "adabn" or not within(key, TRAINING_KEYS):
                pairs += [key, value]
        return train(CONFIGS / config, overrides=pairs)

    run("1/3 Training a source detector on clear scenes", "source.yaml", "source")
    adabn = run(
        "2/3 The baseline: target statistics alone",
        "adapt.yaml",
        "adabn",
        *source,
        "SFOD.RECIPE",
        "adabn",
        "SFOD.GUARD",
        False,
    )
    adapted = run(
        "3/3 Adapting to fog, without labels or source images", "adapt.yaml", "adapted", *source
    )
    scores = {
        "source model": adapted[_FOG]["source"]["AP50"],
        "AdaBN alone": adabn[_FOG]["AP50"],
        "adapted model": adapted[_FOG]["AP50"],
    }
    show("On generated foggy scenes", [["", "AP50"], *([k, f"{v:.1f}"] for k, v in scores.items())])
    return scores
