"""The fixed limits past which something is refused. The sandbox's are in its `_wire/bounds.py`."""

from sandbox.embedding import MAX_CODE_SIZE

MAX_AGENT_NAME_LENGTH = 100
MAX_NATIVE_NAME_LENGTH = 64
"""For a contract that a model calls as one of its own tools."""

MAX_INPUTS = 100
"""How many inputs a model can be given at once. Each adds its description to the task."""
MAX_INPUT_FILE_SIZE = 256 * 2**20
"""For the command's `--input`."""
MAX_FILES_HANDED_OVER = 1000
MAX_BYTES_SENT_BACK = 24 * 2**20
"""For a sub-agent's files. This leaves room for its answer in the 32 MB that one value may have."""

MAX_LABELS = 32
# A label has to fit in one entry of a database's index.
MAX_LABEL_NAME = 64
MAX_LABEL_VALUE = 256

MAX_QUEUED = 100
"""How many messages can wait for one long-lived agent."""
MAX_SUSPENSIONS = 10
"""How often a provider may suspend one reply."""
MAX_WORKER_ATTEMPTS = 10
"""A queued call may itself be what kills its workers."""

# What a stream keeps for a reader who is slow.
MAX_EVENTS = 10_000
MAX_CHARACTERS = 4_000_000

# The MCP SDK validates a request or a reply in one piece, on the event loop.
MAX_MCP_TOOLS = 5000
MAX_MCP_LIST_SIZE = 2_000_000
MAX_MCP_SCHEMA_SIZE = 50_000
MAX_MCP_BLOCKS = 40_000
MAX_MCP_REQUEST_SIZE = 8 * MAX_CODE_SIZE  # JSON may take six bytes to write one
MAX_MCP_REQUEST_TOKENS = 10_000
