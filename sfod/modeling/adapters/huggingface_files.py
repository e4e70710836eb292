"""Loading a Hugging Face detector: whole, from safetensors alone, and without running its code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sfod.errors import SfodError, some
from sfod.progress import console

SCHEME = "hf://"  # in MODEL.WEIGHTS


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The module `transformers`, without its progress bars and its loading reports."""
    import transformers  # slow to import

    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_pretrained(name: str) -> tuple[Any, Any]:
    """The model of `AutoModelForObjectDetection` and its image processor, by name or folder."""
    try:
        with quiet_transformers() as transformers:
            return _load(transformers, name)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise SfodError(f"Cannot load the Hugging Face detector '{name}': {reason}") from error


def _load(transformers: Any, name: str) -> tuple[Any, Any]:
    from huggingface_hub import try_to_load_from_cache
    from safetensors import SafetensorError

    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
    elif not try_to_load_from_cache(name, "model.safetensors"):
        console.print(f"Downloading {name} from the Hugging Face hub.")
    try:
        model, report = transformers.AutoModelForObjectDetection.from_pretrained(
            name,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU it would download them from the hub, and run them
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are named below
        )
    except SafetensorError as error:
        raise ValueError(f"its weights are damaged ({error}).") from error
    problems = {
        "lack": report["missing_keys"],
        "have another shape for": [key for key, *_ in report["mismatched_keys"]],
        "also hold": [x for x in report["unexpected_keys"] if "num_batches_tracked" not in x],
    }
    for problem, keys in problems.items():
        if keys:
            raise ValueError(f"its weights {problem} {some(sorted(keys), 4)}.")
    alone = folder.is_dir() and not any(folder.glob("*processor*"))
    if alone and model.config.model_type == "detr":
        return model, transformers.DetrImageProcessor()  # `save_pretrained` writes the model alone
    return model, transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def class_names(config: Any) -> list[str]:
    """A model's classes. A repeated name, such as COCO's "N/A" for its gaps, gets its number."""
    names = [str(config.id2label.get(index, "N/A")) for index in range(config.num_labels)]
    return [x if names.count(x) == 1 else f"{x} {index}" for index, x in enumerate(names)]
