"""Glue for frameworks. Each module imports its own, and the core imports none of them."""
