"""What a loss or a layer can ask of a run."""

from enum import StrEnum


class Need(StrEnum):
    """A component lists these in its `needs`. The run provides each, or is refused at its start."""

    # Parts of `Rows`.
    TEACHER = "teacher"  # Rows.teacher
    COMMITTEE = "committee"  # Rows.committee
    SOURCE = "source"  # Rows.source, beside the target's rows
    LABELS = "labels"  # the labelled source's rows, in place of the target's
    DOMAINS = "domains"  # the same, from at least two labelled domains

    # The size of a forward pass.
    TWO_IMAGES = "pairs"
    TWO_IMAGES_PER_DOMAIN = "domain pairs"

    # The kind of model.
    DETECTOR = "detector"
    SEGMENTER = "segmenter"
    DENSE_PREDICTOR = "dense"  # a detector or a segmenter
    COLOR = "colour"  # three input channels

    # Parts of the `Learner`.
    LABELER = "labeler"
    IMAGE_DISCRIMINATOR = "image_discriminator"
    INSTANCE_DISCRIMINATOR = "instance_discriminator"
    REFERENCE = "reference"  # features to align the target's with: the source's or the teacher's

    # The component takes the place of the model's own losses on labelled images.
    OWN_SUPERVISION = "own supervision"
