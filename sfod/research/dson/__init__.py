"""DSON: each source domain learns its mix of batch and instance norm."""
