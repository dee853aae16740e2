"""Makes the Python processes that the tests start spend less time collecting garbage.

conftest.py puts this folder on PYTHONPATH. A short command otherwise spends about a second
searching the objects of its imports for cycles, first as they load and again as it exits. Guests
never load this file, and neither do the commands in test_packaging.py.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
