"""What the host asks of a fork server. This imports little, so that a server can start early."""

import errno
import struct
import sys
from typing import Literal, NamedTuple, TypeAlias

Language: TypeAlias = Literal["lua", "python"]
Isolation: TypeAlias = Literal["kernel", "process"]

FORK_REQUEST = struct.Struct(">QQ?64p")
"""What the host sends to a fork server along with a new guest's socket and its `OutputTail`.

It holds the guest's limits on memory and disk (0 for none), whether the guest is a spare, which is
one that is forked before any sandbox needs it, and the name of its time zone. A guest's working
folder is a third descriptor.
"""
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS, errno.ENOSPC)


class GuestConfig(NamedTuple):
    """What a fork server loads. Sandboxes with equal configs are forked from one server."""

    language: Language
    isolation: Isolation = "kernel"
    imports: tuple[str, ...] = ()
    prelude: str | None = None
    """The path of a file of trusted code in `language`.

    It defines the adapters that can wrap host functions.
    """
    folder: bool = False
    """Whether each guest has a working folder."""
    dataframes: bool = False
    """Whether DataFrames, Series and arrays cross as themselves."""

    @property
    def packages(self) -> list[str]:
        """The imports that are not from the standard library."""
        standard = sys.stdlib_module_names
        return [name for name in self.imports if name.partition(".")[0] not in standard]

    @property
    def threads(self) -> bool:
        """Whether guests may start threads, as installed packages do."""
        return self.folder and bool(self.packages)

    @property
    def lacks_landlock(self) -> bool:
        """Whether guests have packages and no folder, which happens only without Landlock."""
        return not self.folder and bool(self.packages)


def is_shortage(error: BaseException | None) -> bool:
    """Say whether an error, or any of the errors that caused it, reports a lack of resources."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES):
        return True
    return is_shortage(error.__cause__)
