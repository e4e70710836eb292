"""Teachers: the detectors whose boxes are fused into the default method's labels.

`own_teachers.py` has the two that are made from the user's detector. The others are *outside
teachers*, which `ensemble.py` holds for a run. It calls `class_matching.py` and `weighting.py` to
calibrate them, and `detection_cache.py` to run them.
"""

from sfod.methods.teachers import huggingface, predictions
from sfod.methods.teachers.ensemble import OutsideTeachers
from sfod.methods.teachers.outside_teacher import Teacher
from sfod.methods.teachers.own_teachers import OWN_TEACHERS, EmaTeacher, OwnViews

__all__ = [
    "OWN_TEACHERS",
    "EmaTeacher",
    "OutsideTeachers",
    "OwnViews",
    "Teacher",
    "huggingface",
    "predictions",
]
