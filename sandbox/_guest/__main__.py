"""The fork server's entry point, run by path: `__main__.py CONTROL_FD CONFIG SEARCH_PATH...`."""

import sys
import types
from pathlib import Path

if __name__ == "__main__":
    # The host's folders go last: a script there named `queue.py` must not be imported unconfined.
    sys.path += [folder for folder in sys.argv[3:] if folder not in sys.path]
    # A bare stand-in for the package, whose real __init__ would load the host side.
    package = sys.modules["sandbox"] = types.ModuleType("sandbox")
    package.__path__ = [str(Path(__file__).parent.parent)]

    from sandbox._guest.fork_server import serve

    serve(int(sys.argv[1]), sys.argv[2])
