"""SFDA for segmentation: distillation on generated images, and easy and hard patches."""
