"""TTT: keep training the shared stages to predict rotations, on the target."""
