"""Whether to deploy an adapted detector. It changes no model.

`evidence.py` matches both detectors' boxes with labels or with the teachers', `decision.py` decides
on that, and `thresholds.py` chooses each class's score threshold.
"""

from sfod.verdict.decision import VERDICT_FILE, Verdict, decide
from sfod.verdict.evidence import Evidence, Predictions

__all__ = ["VERDICT_FILE", "Evidence", "Predictions", "Verdict", "decide"]
