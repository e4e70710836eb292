"""A pretrained object detector from the Hugging Face hub, or from a folder, as a teacher."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from sfod.config.checks import MIN_SCORE
from sfod.errors import SfodError
from sfod.methods.teachers.outside_teacher import Teacher, TeacherUnavailable
from sfod.modeling.fast import accelerate
from sfod.modeling.fast.precision import run_in_float32
from sfod.progress import console
from sfod.registry import TEACHERS

DEFAULT_MODEL = "facebook/detr-resnet-50"


@TEACHERS.register("huggingface")
class HuggingFaceTeacher(Teacher):
    """Any model of `AutoModelForObjectDetection`, with its own pre- and post-processing.

    Only safetensors weights are read, and no code of the model's repository is run.

    Args:
        model: its name on the hub, or its folder.
        short_side: of its input in pixels, if it takes images of any size.
        optional: whether the run goes on without it if it cannot be downloaded.
    """

    def __init__(
        self,
        device: str,
        model: str = DEFAULT_MODEL,
        short_side: int = 540,
        optional: bool = False,
        bfloat16: bool = False,
    ) -> None:
        if short_side < 32:
            raise ValueError("short_side must be at least 32")
        self.name, self.device, self.bfloat16 = str(model), torch.device(device), bfloat16
        try:
            self.model, self.processor = _load(self.name)
        except (OSError, ValueError) as error:
            failure = TeacherUnavailable if optional else SfodError
            reason = str(error).splitlines()[0]
            raise failure(f"Cannot load the teacher '{model}': {reason}") from error
        if self.processor.size.get("shortest_edge"):
            self.processor.size["shortest_edge"] = short_side
        names = self.model.config.id2label
        self.classes = [names.get(index, "") for index in range(max(names) + 1)]
        self.fingerprint = self._digest()
        _prepare(self.model)
        self.model.eval().to(device, memory_format=torch.channels_last)

    def _digest(self) -> str:
        settings = self.model.config.to_json_string() + self.processor.to_json_string()
        digest = hashlib.sha256(settings.encode())
        for weight in self.model.state_dict().values():
            digest.update(weight.contiguous().numpy().tobytes())
        return digest.hexdigest()

    @torch.no_grad()
    def detect(self, image: Tensor, file_name: str) -> Instances:
        size = (image.shape[1], image.shape[2])
        inputs = self.processor(
            images=image, input_data_format="channels_first", return_tensors="pt"
        )
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            outputs = self.model(**inputs.to(self.device))
        (found,) = self.processor.post_process_object_detection(outputs, MIN_SCORE, [size])
        return Instances(
            size,
            pred_boxes=Boxes(found["boxes"]),
            scores=found["scores"],
            pred_classes=found["labels"],
        )


def _prepare(model: nn.Module) -> None:
    """Give a model faster layers, and keep its box and class heads in float32."""
    accelerate(model)
    for name, layer in list(model.named_modules()):
        if type(layer).__name__.endswith("FrozenBatchNorm2d"):  # PyTorch's takes one pass
            state = layer.state_dict()
            model.set_submodule(name, norm := nn.BatchNorm2d(len(state["weight"])))
            norm.load_state_dict(state, strict=False)
        elif isinstance(layer, nn.Linear) and any(x in name for x in ("bbox", "class", "score")):
            run_in_float32(layer)


def _load(name: str) -> tuple[Any, Any]:
    """The model and its image processor."""
    import transformers  # slow to import
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
    elif not try_to_load_from_cache(name, "model.safetensors"):
        console.print(f"Downloading the teacher {name} from the Hugging Face hub.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # what matters of its loading report is checked here
    try:
        model, report = transformers.AutoModelForObjectDetection.from_pretrained(
            name,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        raise ValueError(f"its weights lack {min(report['missing_keys'])}.")
    if (
        model.config.model_type == "detr"
        and folder.is_dir()
        and not any(folder.glob("*processor*"))
    ):
        return model, transformers.DetrImageProcessor()  # `save_pretrained` writes the model alone
    return model, transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
