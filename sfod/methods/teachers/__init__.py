"""Outside teachers: other detectors, whose boxes are fused into the default method's labels.

`ensemble.py` holds a run's teachers. It calls `class_matching.py` and `weighting.py` to calibrate
them, and `detection_cache.py` to run them.
"""

from sfod.methods.teachers import huggingface, predictions
from sfod.methods.teachers.ensemble import OutsideTeachers
from sfod.methods.teachers.outside_teacher import Teacher

__all__ = ["OutsideTeachers", "Teacher", "huggingface", "predictions"]
