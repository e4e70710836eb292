"""Target-specific normalisation: each test batch by its own statistics. No training."""
