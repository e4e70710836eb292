"""The `--teacher` option, as config settings."""

from collections.abc import Sequence
from typing import Any

from sfod.api.inputs import Paths, as_list
from sfod.config.checks import within
from sfod.config.merge import given_keys, parse_pairs
from sfod.errors import SfodError
from sfod.methods.teachers import OWN_TEACHERS, huggingface
from sfod.registry import TEACHERS

_TEACHER_KEYS = (
    "SFOD.TEACHERS",
    "SFOD.METHOD.guarded.foundation",
    "SFOD.METHOD.consensus.foundation",
)


def teacher_settings(teacher: Paths | None, method: str, settings: Sequence[Any]) -> list[Any]:
    """`KEY VALUE` pairs that name the outside teachers.

    Args:
        teacher: "none", or each a Hugging Face model's name or folder, a JSON file of predictions
            or a registered teacher. By default the default method takes a pretrained detector if
            it can be had, unless the user's other `settings` name teachers.
    """
    names = as_list(teacher)
    own = [f"SFOD.TEACHERS.{name}" for name in OWN_TEACHERS]
    keys = given_keys(parse_pairs(settings))
    given = [key for key in keys if within(key, _TEACHER_KEYS) and not within(key, own)]
    if names is None:
        if method != "default" or given:
            return []
        return ["SFOD.TEACHERS.huggingface", {"model": huggingface.DEFAULT_MODEL, "optional": True}]
    if "none" in names:
        if len(names) > 1 or given or method == "foundation":
            raise SfodError("--teacher none contradicts the other teachers that are named.")
        return []

    pairs: list[Any] = []
    for name in names:
        if name in TEACHERS:
            pairs += [f"SFOD.TEACHERS.{name}", {}]
            continue
        is_file = name.lower().endswith(".json")
        kind, argument = ("predictions", "file") if is_file else ("huggingface", "model")
        key = f"SFOD.TEACHERS.{kind}.{argument}"
        if key in pairs or key in given:
            raise SfodError(f"A run takes one '{kind}' teacher, and {name} is a second.")
        pairs += [key, name]
    return pairs
