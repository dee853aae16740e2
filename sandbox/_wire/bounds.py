"""The fixed limits. Guests check them to give good errors; the host checks them to be safe."""

KB = 1024
MB = 1024 * KB

MAX_CODE_SIZE = 256 * KB
"""The largest size that a snippet's source may have, in bytes of UTF-8."""
VALUE_SIZE = 32 * MB
VALUE_ELEMENTS = 2_000_000
VALUE_DEPTH = 100
OUTPUT_SIZE = 1 * MB
SNAPSHOT_SIZE = 10 * MB
MESSAGE_LENGTH = 10_000

TOO_LARGE = f"the value is larger than the limit of {VALUE_SIZE // MB} MB"
TOO_MANY = f"the value has more than the limit of {VALUE_ELEMENTS:,} elements"
TOO_DEEP = f"the value is nested deeper than the limit of {VALUE_DEPTH} levels"
CYCLE = "the value contains itself (a cycle), so it cannot be copied"
