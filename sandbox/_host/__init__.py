"""The trusted side of a sandbox. It starts guests, and treats all that they send as hostile."""
