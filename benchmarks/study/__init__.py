"""The checks of the paper: a TOML file for each study, and the stability of its rule."""
