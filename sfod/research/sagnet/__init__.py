"""SagNet: learn from content under random styles, and unlearn style."""
