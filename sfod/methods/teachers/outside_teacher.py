"""The interface of an outside teacher."""

from collections.abc import Sequence

from detectron2.structures import Boxes, Instances
from torch import Tensor

from sfod.errors import SfodError


class Teacher:
    """Another detector, with classes of its own. It never trains.

    Attributes:
        name: what messages call it.
        classes: the names of its classes.
        fingerprint: changes whenever its detections could. If it is not empty, the detections are
            cached under it and the image's pixels.
        bfloat16: whether it computes in that precision. Those detections are cached apart.
        batch_size: the most images that `detect_batch` is given.
    """

    name: str
    classes: Sequence[str]
    fingerprint: str = ""
    bfloat16: bool = False
    batch_size: int = 1

    def detect(self, image: Tensor, file_name: str) -> Instances | None:
        """The detections on an image [3, H, W] of uint8 RGB, in its pixels.

        They have `pred_boxes`, `scores` from 0 to 1, and `pred_classes` that index `classes`.
        None means that the teacher has no opinion on this image, not that the image is empty.
        """
        raise NotImplementedError

    def detect_batch(
        self, images: Sequence[Tensor], file_names: Sequence[str]
    ) -> Sequence[Instances | None]:
        """`detect` on each image. A teacher that is faster on several at once overrides this."""
        return [self.detect(image, name) for image, name in zip(images, file_names)]


class TeacherUnavailable(SfodError):
    """An optional teacher cannot be had, and the run may go on without it."""


def from_table(table: Tensor, size: tuple[int, int]) -> Instances:
    """Detections from rows [n, 6] of x1, y1, x2, y2, score and class."""
    table = table.float()
    return Instances(
        size, pred_boxes=Boxes(table[:, :4]), scores=table[:, 4], pred_classes=table[:, 5].long()
    )
