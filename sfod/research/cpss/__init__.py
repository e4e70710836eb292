"""Cross-Patch Style Swap's second stage: a fixed teacher's surer half of each class."""
