"""Data sets that are only folders: of images, of classes, or of images and masks."""

from pathlib import Path

from sfod.data.dataset import Dataset, Frame, require
from sfod.data.images import list_images
from sfod.errors import SfodError


class ImageFolder(Dataset):
    """Images at any depth, without labels."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)

    def files(self) -> list[str]:
        return [str(path) for path in list_images(self.root)]

    def frames(self) -> list[Frame]:
        raise SfodError(
            f"No labels in {self.root.absolute()}.\nLooked for COCO or BDD100K JSON, VOC XML, "
            f"YOLO text with its class names, and KITTI's label_2."
        )


class ClassFolders(ImageFolder):
    """`root/<class>/<image>`."""

    task = "classification"

    def frames(self) -> list[Frame]:
        images = list_images(self.root)
        if stray := [path for path in images if path.parent == self.root]:
            raise SfodError(f"{stray[0]} is in no class folder. Expected {self.root}/<class>/.")
        return [Frame(str(path), names=path.relative_to(self.root).parts[:1]) for path in images]


class MaskFolders(ImageFolder):
    """`root/images/<name>.*` and `root/masks/<name>.png`, whose values index the classes."""

    task = "segmentation"

    def __init__(self, root: str | Path) -> None:
        self.masks = Path(root, "masks")
        super().__init__(Path(root, "images") if Path(root, "images").is_dir() else root)

    def frames(self) -> list[Frame]:
        frames = []
        for image in list_images(self.root):
            mask = self.masks / image.relative_to(self.root).with_suffix(".png")
            frames.append(Frame(str(image), mask=str(require(mask, f"the mask of {image.name}"))))
        return frames
