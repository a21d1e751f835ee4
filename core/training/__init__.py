"""Local training and evaluation of a task's PyTorch model."""
