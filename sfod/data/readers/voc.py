"""Pascal VOC XML, as in Sim10k, Clipart and LabelImg's output."""

from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

from sfod.data.dataset import DIFFICULT, OBJECT, Box, Dataset, Frame, require
from sfod.data.images import list_files
from sfod.data.readers.common import images_by_stem, reading
from sfod.errors import SfodError
from sfod.files import read_text


class Voc(Dataset):
    """Each XML file labels the image of its own name; `<filename>` and `<path>` are not trusted.

    Args:
        root: a folder with `Annotations`, or any folder of XML files with the images in or
            beside it.
        split: a list in `ImageSets/Main` to keep. By default, every XML file.
    """

    def __init__(self, root: str | Path, split: str | None = None) -> None:
        self.root, self.split = require(Path(root), "the VOC data set"), split

    @cached_property
    def _pairs(self) -> dict[Path, Path]:
        """Label file -> image."""
        labels = list_files(self.root, [".xml"])
        if self.split:
            listing = require(self.root / "ImageSets" / "Main" / f"{self.split}.txt", "the split")
            by_stem = {path.stem: path for path in labels}
            stems = filter(None, map(str.strip, read_text(listing).splitlines()))
            folder = self.root / "Annotations"
            labels = [
                by_stem.get(s) or require(folder / f"{s}.xml", "a listed label") for s in stems
            ]
        beside = self.root.absolute().parent
        images = images_by_stem(
            base / sub for base in (self.root, beside) for sub in ("JPEGImages", "images", "")
        )
        pairs = {}
        for label in labels:
            named = images.get(label.stem, [])
            # Several images of one name: take the one whose folders are most like the label's.
            likeness = [len(set(image.parts) & set(label.parts)) for image in named]
            if not named or likeness.count(max(likeness)) > 1:
                problem = "Several images are" if named else "No image is"
                raise SfodError(f"{problem} named like {label}, in or beside {self.root}.")
            pairs[label] = named[likeness.index(max(likeness))]
        return pairs

    def files(self) -> list[str]:
        return [str(image) for image in self._pairs.values()]

    def frames(self) -> list[Frame]:
        return [Frame.of(image, _read_boxes(label)) for label, image in self._pairs.items()]


def _read_boxes(path: Path) -> list[Box]:
    boxes: list[Box] = []
    with reading(path, "VOC XML"):
        root = ElementTree.fromstring(path.read_bytes())
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        for thing in root.findall("object"):
            corners = (f"bndbox/{name}" for name in ("xmin", "ymin", "xmax", "ymax"))
            x1, y1, x2, y2 = (float(_text(thing, corner)) for corner in corners)
            difficult = thing.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
            kind = DIFFICULT if difficult else OBJECT
            boxes.append(((x1 - 1, y1 - 1, x2, y2), _text(thing, "name"), kind))  # counted from 1
    return boxes


def _text(element: ElementTree.Element, path: str) -> str:
    if text := element.findtext(path, "").strip():
        return text
    raise KeyError(path)
