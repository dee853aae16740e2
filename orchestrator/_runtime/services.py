from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator._runtime.models import Models
from orchestrator._runtime.servers import Servers

if TYPE_CHECKING:
    from orchestrator._remote.temporal import Temporal
    from orchestrator._store.journal import StoreJournal


@dataclass(frozen=True)
class Services:
    """What all the conversations of one start have to hand."""

    models: Models
    servers: Servers
    journal: "StoreJournal | None"
    temporal: "Temporal | None"
