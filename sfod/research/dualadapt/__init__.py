"""DualAdapt: a labelled server and unlabelled clients that exchange no image."""
