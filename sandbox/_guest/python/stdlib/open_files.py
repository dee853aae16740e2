"""Flushes the files that a snippet leaves open, as Python does when a script exits."""

import builtins
import io
import weakref
from functools import wraps
from typing import IO, Any


class OpenFiles:
    """Replaces `open` with one that remembers each file."""

    def __init__(self) -> None:
        self._files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        plain_open = io.open

        @wraps(plain_open)
        def open(*args: Any, **kwargs: Any) -> IO[Any]:
            file: IO[Any] = plain_open(*args, **kwargs)
            self._files.add(file)
            return file

        vars(io)["open"] = vars(builtins)["open"] = open

    def flush(self) -> None:
        """Flush every file, and then raise the first error. A file is reported only once."""
        errors = []
        for file in list(self._files):
            try:
                file.flush()
            except ValueError:  # it is closed
                self._files.discard(file)
            except OSError as error:
                self._files.discard(file)
                errors.append(OSError(error.errno, error.strerror, file.name))
        if errors:
            raise errors[0]
