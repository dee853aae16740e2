"""The fork server's entry point, run by path: `__main__.py CONTROL_FD CONFIG SEARCH_PATH...`."""

import sys
import types
from pathlib import Path

if __name__ == "__main__":
    # The host's folders go last, so that a script there with a name such as `queue.py` is not
    # imported in place of the standard module and run without confinement.
    sys.path += [folder for folder in sys.argv[3:] if folder not in sys.path]
    # An empty module replaces the package, because the real __init__ would import the host side.
    package = sys.modules["sandbox"] = types.ModuleType("sandbox")
    package.__path__ = [str(Path(__file__).parent.parent)]

    from sandbox._guest.fork_server import serve

    serve(int(sys.argv[1]), sys.argv[2])
