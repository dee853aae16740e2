"""Makes the Python processes that the tests start start more quickly.

conftest.py puts this folder on PYTHONPATH. Guests never load this file, and neither do the commands
in test_packaging.py.
"""

import atexit
import gc
import sys

# A short command otherwise spends about a second searching the objects of its imports for cycles,
# first as they load and again as it exits.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

# JupyterLab installs this package, and jsonschema then spends one to four seconds importing it. It
# only checks the format `iri`, and the product checks no formats.
sys.modules["rfc3987_syntax"] = None
