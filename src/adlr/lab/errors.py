"""The errors that the command line shows without a traceback."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting, data file or output folder that the user must change."""


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:  # torch has no class for this on the CPU
        if not (
            isinstance(error, MemoryError) or re.search("(allocate|out of) memory", str(error))
        ):
            raise
        print("error: out of memory: lower --batch-size, --size or --workers", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
