"""The trusted side: it starts workers, and believes nothing that they send."""
