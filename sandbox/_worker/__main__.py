"""The fork server's entry point, run by path: `__main__.py CONTROL_FD IMAGE SEARCH_PATH...`."""

import sys
import types
from pathlib import Path

if __name__ == "__main__":
    sys.path[:] = sys.argv[3:]
    # A bare stand-in for the package, whose real __init__ would load the host side.
    package = sys.modules["sandbox"] = types.ModuleType("sandbox")
    package.__path__ = [str(Path(__file__).parent.parent)]

    from sandbox._worker.server import serve

    serve(int(sys.argv[1]), sys.argv[2])
