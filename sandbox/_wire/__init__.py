"""The messages that the host and its guests exchange, and the data that those may carry."""
