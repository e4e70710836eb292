"""Batch-norm statistics, and the loss that keeps activations at the source's."""
