"""The one trainer, with its checkpoints, and the inference that scores what it makes."""
