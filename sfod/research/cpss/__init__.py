"""Cross-Patch Style Swap's second stage: self-training on each class's top half."""
