"""Plumbing for lists of tensors, on any device and however they are sharded."""
