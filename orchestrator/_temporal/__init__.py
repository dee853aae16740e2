"""The plug-in that runs agents on workers.

Temporal assigns the calls, and a store holds their data.
"""

from orchestrator._records.errors import require_extra

require_extra("temporal", "Running agents on workers", "temporalio")
