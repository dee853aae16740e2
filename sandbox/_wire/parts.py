"""The keys of a snapshot's parts, which are its DataFrames and its large variables.

A part is kept apart from the snapshot, under a key that is made from its contents. So it is sent,
logged and stored again only if it has changed.
"""

DATAFRAME = "d"
VARIABLE = "v"
"""A key is one of these two letters, followed by the SHA-256 of the part in hexadecimal."""
KEY_LENGTH = 65
SMALLEST_VARIABLE = 4096
"""A variable of fewer bytes than this stays inside the snapshot."""
