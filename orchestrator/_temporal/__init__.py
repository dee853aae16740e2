"""The plug-in that runs agents on workers. Temporal hands out the calls, and a store carries them."""

from orchestrator._records.errors import require_extra

require_extra("temporal", "Running agents on workers", "temporalio")
