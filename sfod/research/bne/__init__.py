"""Batch-norm embeddings: weigh each source's statistics by its distance from the image."""
