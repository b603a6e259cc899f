"""Held-out loss of every optimizer on small workloads with real data."""
