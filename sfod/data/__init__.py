"""Data sets, the loader, and the views that the student sees."""

from sfod.data import super_target, views
from sfod.data.catalog import open_dataset
from sfod.data.dataset import Dataset, Frame

__all__ = ["Dataset", "Frame", "open_dataset", "super_target", "views"]
