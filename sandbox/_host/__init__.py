"""The trusted side: it starts guests, and believes nothing that they send."""
