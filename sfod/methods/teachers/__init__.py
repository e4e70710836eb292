"""Outside teachers: other detectors, whose boxes are fused into the default method's labels."""

from sfod.methods.teachers import huggingface, predictions
from sfod.methods.teachers.ensemble import OutsideTeachers
from sfod.methods.teachers.outside_teacher import Teacher

__all__ = ["OutsideTeachers", "Teacher", "huggingface", "predictions"]
