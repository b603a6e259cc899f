"""The one kind of error that the command line shows without a traceback."""


class InputError(ValueError):
    """A setting, data file or output folder that the user must change."""
