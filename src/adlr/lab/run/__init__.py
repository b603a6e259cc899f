"""One run: an optimizer trains a task from a seed."""
