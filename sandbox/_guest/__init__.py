"""The fork server, and the confined processes that it makes."""
