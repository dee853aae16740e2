"""The fixed limits. Guests check them to give good errors; the host checks them to be safe."""

from typing import NamedTuple

KB = 1024
MB = 1024 * KB

MAX_CODE_SIZE = 256 * KB
"""The largest size that a snippet's source may have, in bytes of UTF-8."""
VALUE_SIZE = 32 * MB
VALUE_ELEMENTS = 2_000_000
VALUE_DEPTH = 100
OUTPUT_SIZE = 1 * MB
STREAMED_OUTPUT_SIZE = 16 * MB
"""How much of a run's output an `on_output` callback is given."""
SNAPSHOT_SIZE = 256 * MB
"""For one sandbox's saved variables."""
CHECKED_ERRORS = 100
CHECKED_CALLS = 1000
"""How many of the calls in a snippet's source have their arguments checked ahead of a run."""
MESSAGE_LENGTH = 10_000
CONCURRENT_CALLS = 10_000
TAPE_SIZE = 1 * MB
"""For the readings of clocks and random sources that one run records."""
LOG_SIZE = 32 * MB
"""For one run."""
ARGUMENTS = 10_000
PROCESSES = 4096
"""How many guests one host may have."""
THREADS = 32
NAMES = 10_000
"""How many names of variables are reported in one list. A snippet can make a million."""
NAME_LENGTH = 1000

MOUNTED = 1_000_000
"""For the files and folders of a read-only mount, each of which gets a link."""
OUTLINE_CHARACTERS = 1700
RAISE_THE_DISK_LIMIT = "Raise `sandbox_disk`, or a Sandbox's `Limits(disk=)`"
FOLDER_DEPTH = 64
FILE_NAME_SIZE = 255

IMAGES = 20
IMAGE_SIZE = 5 * MB
IMAGES_SIZE = 20 * MB
ELEMENTS_SEARCHED_FOR_IMAGES = 10_000

SECONDS_TO_CHECK = 10
SETUP_SECONDS = 1, 10
"""The setup gets the sandbox's timeout, but at least the first of these and at most the second."""
REPLAY_CPU_TIME = 30
"""The seconds that a replay may spend on a run."""
SAVING_CPU_TIME = 10
"""The seconds that a guest may spend on saving or restoring its variables."""
SAVING_SPEED = 10 * MB
"""For each this many bytes that it restores, it gets a second more."""
SAVING_SECONDS = 120
SAVING_SECONDS_WITHOUT_WORK = 10

# These bound the steps of a validation that cannot be split into slices.
JSON_TEXT = 1 * MB
"""How much JSON text is parsed in one value. Parsing multiplies its size."""
MATCHED_TEXT = 1_000_000
SECONDS_TO_BACKTRACK = 0.05
UNDECLARED_KEYS = 10_000
EQUAL_HASHES = 100


class ValueLimits(NamedTuple):
    size: int
    elements: int

    @property
    def too_large(self) -> str:
        return f"the value is larger than the limit of {self.size // MB} MB"

    @property
    def too_many(self) -> str:
        return f"the value has more than the limit of {self.elements:,} elements"


VALUE = ValueLimits(VALUE_SIZE, VALUE_ELEMENTS)
INPUT = ValueLimits(256 * MB, 50_000_000)
"""One of the host's inputs may be larger than other values, because no snippet chooses its size."""

TOO_LARGE = VALUE.too_large
TOO_MANY = VALUE.too_many
TOO_DEEP = f"the value is nested deeper than the limit of {VALUE_DEPTH} levels"
CYCLE = "the value contains itself (a cycle), so it cannot be copied"

DATAFRAMES_SIZE = 256 * MB
"""For all the DataFrames, Series and arrays in one value."""
DATAFRAME_COLUMNS = 20_000
DATAFRAME_OBJECTS = 10_000_000
"""For the Python objects in one DataFrame, which take far more memory than their encoding does."""

DATAFRAMES_TOO_LARGE = (
    f"the value's DataFrames and arrays are larger than the limit of {DATAFRAMES_SIZE // MB} MB"
)
PASS_PROCESS_ISOLATION = 'pass isolation="process" (on the command line, --isolation process)'
NEEDS_DATA_EXTRA = "DataFrames need pandas and pyarrow: install this package with its `data` extra"
