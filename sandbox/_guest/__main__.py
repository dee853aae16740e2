"""The fork server's entry point, run by path: `__main__.py CONTROL_FD CONFIG SEARCH_PATH...`."""

import gc
import sys
import types

if __name__ == "__main__":
    gc.disable()  # nearly everything loaded here stays in use, so collecting would waste time
    # An empty module replaces the package, because the real __init__ would import the host side.
    package = sys.modules["sandbox"] = types.ModuleType("sandbox")
    package.__path__ = [__file__.rsplit("/", 2)[0]]
    from sandbox._guest.startup import fix_hash_of_none, import_without_fork_hooks

    if sys.version_info < (3, 12):
        fix_hash_of_none()
    import_without_fork_hooks("threading", "random")
    if sys.flags.no_site:
        import site

        site.main()  # the host has put this off with -S, because it can import any module
    # The host's folders go last, so that a script there with a name such as `queue.py` is not
    # imported in place of the standard module and run without confinement.
    sys.path += [folder for folder in sys.argv[3:] if folder not in sys.path]

    from sandbox._guest.fork_server import serve

    serve(int(sys.argv[1]), sys.argv[2])
