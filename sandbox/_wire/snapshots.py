"""What the host knows of a snapshot: its first bytes, and the keys of its parts."""

from sandbox._wire.bounds import KB, MB

PREFIX = b"\xc1\x03"
"""A snapshot in format 3 begins with this. The next byte says whether it holds a DataFrame."""
PREFIX_WITH_DATAFRAMES = PREFIX + b"\x01"

VARIABLE = "v"
"""A part's key is this letter, followed by the SHA-256 of the part in hexadecimal."""
KEY_LENGTH = 65
SMALLEST_PART = 4 * KB
LARGEST_PART = MB
