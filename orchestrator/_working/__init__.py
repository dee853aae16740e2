"""A worker: the process that runs agents for callers elsewhere."""

import orchestrator._remote  # noqa: F401  (it checks for the extra)
