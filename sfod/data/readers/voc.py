"""Pascal VOC XML, as in Sim10k, Clipart and LabelImg's output."""

import re
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

from sfod.data.dataset import DIFFICULT, OBJECT, Box, Dataset, Frame, require, stated_size
from sfod.data.images import list_files
from sfod.data.readers.parsing import images_by_stem, listed_names, reading
from sfod.errors import SfodError


class Voc(Dataset):
    """Each XML file labels the image of its own name; `<filename>` and `<path>` are not trusted.

    Args:
        root: a folder with `Annotations`, or any folder of XML files with the images in or
            beside it.
        listing: a list under `ImageSets` of the images to keep. By default, every XML file.
    """

    def __init__(self, root: str | Path, listing: Path | None = None) -> None:
        self.root, self.listing = require(Path(root), "the VOC data set"), listing

    @cached_property
    def _pairs(self) -> dict[Path, Path]:
        """Label file -> image."""
        labels = list_files(self.root, [".xml"])
        if self.listing:
            labels = self._listed(self.listing, {path.stem: path for path in labels})
        images = images_by_stem(self._image_folders())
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

    def _listed(self, listing: Path, by_stem: dict[str, Path]) -> list[Path]:
        """A class's own list, such as car_val.txt, follows each name with 1, 0 or -1."""
        labels = []
        for line in listed_names(listing):
            name = re.sub(r"\s+(-1|0|1)$", "", line)
            found = by_stem.get(line) or by_stem.get(name) or by_stem.get(Path(name).stem)
            labels.append(
                found or require(self.root / "Annotations" / f"{name}.xml", "a listed label")
            )
        return labels

    def _image_folders(self) -> list[Path]:
        """Where the images may be, likeliest first. Those of labels/test lie in images/test."""
        root, names = self.root.absolute(), ("JPEGImages", "images")
        inside = [root / name for name in (*names, "")]
        twins = [root.parent.parent / name / root.name for name in names]
        return [*inside, *twins, *(root.parent / name for name in (*names, ""))]

    def files(self) -> list[str]:
        return [str(image) for image in self._pairs.values()]

    def frames(self) -> list[Frame]:
        return [_read_frame(label, image) for label, image in self._pairs.items()]


def _read_frame(path: Path, image: Path) -> Frame:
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
        size = stated_size({side.tag: (side.text or "").strip() for side in root.findall("size/*")})
    return Frame.of(image, boxes, size=size)


def _text(element: ElementTree.Element, path: str) -> str:
    if text := element.findtext(path, "").strip():
        return text
    raise KeyError(path)
