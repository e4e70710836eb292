"""Tracing a detector into each format, and running the result."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from detectron2.modeling.roi_heads import cascade_rcnn
from torch import Tensor, nn

from sfod.modeling.adapters.detector import boxes_only
from sfod.modeling.adapters.huggingface import HuggingFaceDetector
from sfod.modeling.adapters.library import LibraryDetector

OUTPUTS = ("boxes", "scores", "classes")
_OPSET = 16  # the first whose RoIAlign has detectron2's half-pixel offset
_ANTIALIAS_OPSET = 18  # the first that can resize as Hugging Face's processors do

Runner = Callable[[Tensor], Sequence[Tensor]]


class TensorDetector(nn.Module):
    """From one image [3, H, W] to boxes [n, 4], scores [n] and classes [n], best first."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = [{"image": image}]
        if isinstance(self.model, LibraryDetector):
            (found,) = self.model.detect([image], resize=False)
        elif hasattr(self.model, "roi_heads"):
            with boxes_only(self.model.roi_heads):
                (found,) = self.model.inference(inputs, do_postprocess=False)
        else:
            found = self.model(inputs)[0]["instances"]
        # Tracing would fix the image's size in detectron2's own post-processing.
        size = torch._shape_as_tensor(image)[1:].flip(0).repeat(2).to(image)
        boxes = found.pred_boxes.tensor.clamp(min=0).minimum(size)
        kept = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        return boxes[kept], found.scores[kept], found.pred_classes[kept]


def _as_tensor(original: Callable[..., Tensor], data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.as_tensor` would fix a list of maps' sizes, as Deformable DETR has, in the trace."""
    if (
        isinstance(data, list)
        and data
        and isinstance(data[0], tuple)
        and torch.is_tensor(data[0][0])
    ):
        return torch.stack([torch.stack(size) for size in data])
    return original(data, *args, **kwargs)


@contextmanager
def _tracing() -> Iterator[None]:
    """Tracing warns of every check in detectron2. The result is tested on images instead."""
    # A cascade scales its gradients by a Python function, which a file cannot hold.
    unscaled = mock.patch.object(cascade_rcnn._ScaleGradient, "apply", lambda features, _: features)
    traced_sizes = mock.patch.object(torch, "as_tensor", partial(_as_tensor, torch.as_tensor))
    with torch.no_grad(), warnings.catch_warnings(), unscaled, traced_sizes:
        warnings.simplefilter("ignore")
        yield


def _antialiased_resize(graph: Any, images: Any, size: Any, *unused: Any) -> Any:
    """ONNX for PyTorch's antialiased bilinear resizing, which its exporter lacks."""
    sizes = graph.op("Concat", graph.op("Shape", images, end_i=2), size, axis_i=0)
    none = graph.op("prim::Constant")  # for the optional region and scales
    none.setType(torch.OptionalType.ofTensor())
    return graph.op("Resize", images, none, none, sizes, mode_s="linear", antialias_i=1)


def _to_onnx(detector: TensorDetector, image: Tensor) -> bytes:
    file: Any = io.BytesIO()
    axes = {"image": {1: "height", 2: "width"}} | {name: {0: "detections"} for name in OUTPUTS}
    opset = _OPSET
    if isinstance(detector.model, HuggingFaceDetector):
        opset = _ANTIALIAS_OPSET
        name = "aten::_upsample_bilinear2d_aa"
        torch.onnx.register_custom_op_symbolic(name, _antialiased_resize, opset)
    with _tracing():
        torch.onnx.export(
            detector,
            (image,),
            file,
            input_names=["image"],
            output_names=list(OUTPUTS),
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    return file.getvalue()


def _open_onnx(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return lambda image: list(map(torch.from_numpy, session.run(None, {"image": image.numpy()})))


def _to_torchscript(detector: TensorDetector, image: Tensor) -> bytes:
    file = io.BytesIO()
    with _tracing():
        torch.jit.save(torch.jit.trace(detector, (image,), check_trace=False), file)
    return file.getvalue()


def _open_torchscript(content: bytes) -> Runner:
    with warnings.catch_warnings(action="ignore"):  # of TorchScript's deprecation
        return torch.jit.load(io.BytesIO(content))


class Format(NamedTuple):
    """A file's name, how its content is made from a detector and an image, and how that runs."""

    file_name: str
    convert: Callable[[TensorDetector, Tensor], bytes]
    open: Callable[[bytes], Runner]


FORMATS = {
    "onnx": Format("model.onnx", _to_onnx, _open_onnx),
    "torchscript": Format("model.ts", _to_torchscript, _open_torchscript),
}
