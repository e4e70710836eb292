"""MixStyle: mix the images' feature statistics in training."""
