"""Stylised training images, by AdaIN."""
