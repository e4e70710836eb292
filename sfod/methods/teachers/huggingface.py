"""A pretrained object detector from the Hugging Face hub, or from a folder, as a teacher."""

import hashlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor, nn

from sfod.errors import SfodError
from sfod.methods.teachers.outside_teacher import Teacher, TeacherUnavailable
from sfod.modeling.adapters.huggingface import HuggingFaceDetector
from sfod.modeling.adapters.huggingface_files import class_names
from sfod.modeling.fast import accelerate
from sfod.registry import TEACHERS

DEFAULT_MODEL = "facebook/detr-resnet-50"
_GPU_BATCH = 4  # a CPU gains nothing from a batch
_SAME_MODEL = 0.99  # the cosine between a model's weights and those of its adapted copy is higher


@TEACHERS.register("huggingface")
class HuggingFaceTeacher(Teacher):
    """Any model of `AutoModelForObjectDetection`, with its own pre- and post-processing.

    Args:
        model: its name on the hub, or its folder.
        short_side: of its input in pixels, if it takes images of any size.
        optional: whether the run goes on without it if it cannot be downloaded, or is the model
            that is being adapted.
        student: that model.
    """

    def __init__(
        self,
        device: str,
        model: str = DEFAULT_MODEL,
        short_side: int = 540,
        optional: bool = False,
        bfloat16: bool = False,
        fast_kernels: bool = True,
        student: nn.Module | None = None,
    ) -> None:
        if short_side < 32:
            raise ValueError("short_side must be at least 32")
        self.name, self.device, self.bfloat16 = str(model), torch.device(device), bfloat16
        self.batch_size = 1 if self.device.type == "cpu" else _GPU_BATCH
        failure = TeacherUnavailable if optional else SfodError
        try:
            self.detector = HuggingFaceDetector(name=self.name)
        except SfodError as error:
            raise failure(f"The teacher cannot be had. {error}") from error
        if student is not None and _same_model(self.detector, student):
            raise failure(
                f"{model} is the model that is being adapted, so it is no second opinion."
            )
        if self.detector.takes_any_size:
            self.detector.sides = (short_side, self.detector.sides[1])
        self.classes = class_names(self.detector.network.config)
        self.fingerprint = self._digest()
        if fast_kernels:
            accelerate(self.detector)
        self.detector.eval().to(device, memory_format=torch.channels_last)

    def _digest(self) -> str:
        network, processor = self.detector.network, self.detector.processor
        settings = network.config.to_json_string() + processor.to_json_string()
        digest = hashlib.sha256(settings.encode())
        for weight in network.state_dict().values():
            digest.update(weight.contiguous().numpy().tobytes())
        return digest.hexdigest()

    def detect(self, image: Tensor, file_name: str) -> Instances:
        return self.detect_batch([image], [file_name])[0]

    @torch.no_grad()
    def detect_batch(self, images: Sequence[Tensor], file_names: Sequence[str]) -> list[Instances]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.detector.detect([image.to(self.device) for image in images], resize=True)


@torch.no_grad()
def _same_model(first: nn.Module, second: nn.Module) -> bool:
    """Whether two models have the same shapes, and weight matrices that are nearly the same."""
    own, other = ([x for x in model.parameters() if x.dim() > 1] for model in (first, second))
    if [x.shape for x in own] != [x.shape for x in other]:
        return False
    cosines = [F.cosine_similarity(x.flatten(), y.cpu().flatten(), 0) for x, y in zip(own, other)]
    return bool(torch.stack(cosines).median() > _SAME_MODEL)
