"""SagNet: train under randomised styles, against a style classifier."""
