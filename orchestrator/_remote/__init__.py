"""The caller's side of an agent that runs on a worker. The worker's side is in `_working`."""

from orchestrator._definitions.errors import require_extra

require_extra("temporal", "Running agents on workers", "temporalio")
