"""Works out whether a run could have got hold of a variable's data without naming a variable.

It could do so by reflection, or through a hook that an earlier run has left, such as a replaced
`sys.stdout` or a finalizer. Where there is any doubt, all the variables are saved.
"""

import gc
from _thread import _count as count_threads
from types import CodeType

from sandbox._guest.python.policy import GETATTR, CompiledSnippet

_REFLECTION = frozenset({"getattr", "f_locals", "f_back", "help"})
"""These, like any name with a double underscore, may lead to the variables in their own run."""
_HOOKS = frozenset(
    {"globals", "locals", "vars", "eval", "exec", "setattr", "__setattr__", "__dict__"}
    | {"redirect_stdout", "redirect_stderr", "patch", "update_wrapper", "captureWarnings"}
    | {"addaudithook", "codecs", "signal", "weakref", "gc", "ctypes"}
    | {GETATTR}  # the policy puts this in place of `x.__dict__` and the like
)
"""With one of these, or by setting an attribute, a run may leave a way in for any later run."""


class Reach:
    def __init__(self) -> None:
        self.may_have_hooks = False
        self._names: set[str] | None = None
        self._had_threads = False
        self._collections: dict[str, object] = {}
        """This is not empty if the garbage collector has run."""
        gc.callbacks.append(self._collections.__setitem__)

    def read(self, snippet: CompiledSnippet) -> None:
        """Note the code that is about to run. A run that calls a function has none."""
        if self.may_have_hooks:
            return
        names: set[str] = set()
        pending = [snippet.statements, snippet.last]
        for code in pending:
            if code:
                names.update(code.co_names)
                pending += [constant for constant in code.co_consts if type(constant) is CodeType]
        self.may_have_hooks = snippet.sets_attributes or not _HOOKS.isdisjoint(names)
        if _REFLECTION.isdisjoint(names) and "__" not in " ".join(names):
            self._names = names

    def end_run(self) -> set[str] | None:
        """Return the names that the run has used, or `None` if they are not the whole story."""
        names, self._names = self._names, None
        had_threads, self._had_threads = self._had_threads, count_threads() > 0
        # A collection can run a finalizer, or the `finally` of a generator that was dropped.
        if self._collections:
            self._collections.clear()
            return None
        return None if self.may_have_hooks or had_threads else names
