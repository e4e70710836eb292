"""TTT: keep training the shared stages to tell rotations, on the target."""
