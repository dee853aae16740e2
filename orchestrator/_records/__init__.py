"""What a run gives back: outcomes, reasons, usage, the trace, events and errors."""
