"""The `import` statement of snippets."""

import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from sandbox._guest import hints
from sandbox._guest.python.language import standard_modules
from sandbox._guest.python.language.folder_modules import FolderModules
from sandbox._guest.python.language.library import check_attribute
from sandbox._guest.python.language.policy import Refusal
from sandbox._guest.requirements import brought_by
from sandbox._wire.messages import Interface

_OFTEN_FROM = (
    *("collections", "dataclasses", "itertools", "functools", "typing", "math", "datetime"),
    "pathlib",
)


class ImportRefusal(Refusal, ModuleNotFoundError):
    """A refused import. It is an `ImportError`, so that a snippet's fallback for one still runs."""


class Importer:
    """The `__import__` function that snippets use.

    It restricts only what a snippet imports itself, and not what those modules import in turn.
    """

    def __init__(self, allowed: Sequence[str], after_import: Callable[[], None]) -> None:
        self.interface = Interface()
        self.imported: dict[str, None] = {}
        """The modules that snippets have imported. A variable may hold only their package."""
        self.host_modules: Sequence[str] = ()
        self.folder = FolderModules(self.module)
        self.limit: Sequence[str] | None = None
        """What a run that is being replayed was allowed, if this guest is allowed more."""
        self._allowed = allowed
        self._after_import = after_import
        self._brought = {
            name: {each for each in brought_by(name) if not each.startswith("_")}
            for name in allowed
        }
        standard_modules.preload()
        for name in allowed:
            _import_allowed(name)
        self.substitutes: dict[str, ModuleType] = {}
        self.substitute(
            _with(
                importlib,
                import_module=self._import_module,
                __import__=self.load,
                reload=self._reload,
            )
        )
        self.substitute(
            _with(
                operator,
                attrgetter=_checking(operator.attrgetter, names=slice(None)),
                methodcaller=_checking(operator.methodcaller, names=slice(1)),
            )
        )

    def substitute(self, module: ModuleType) -> None:
        """Give snippets this module in place of the real one, unless `allow_imports` names it."""
        if module.__name__ not in self._allowed:
            self.substitutes[module.__name__] = module

    def __call__(
        self,
        name: str,
        globals: object = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if fromlist == [] and globals is not None:
            # This is how C code imports a helper module, as strptime does.
            return __import__(name)
        return self.load(name, globals, locals, fromlist, level)

    def load(
        self,
        name: str,
        globals: object = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        scope = globals if isinstance(globals, dict) else {}
        package = scope.get("__package__") if level else None
        if package in self.host_modules or package in self.folder.names:
            name, level = importlib.util.resolve_name("." * level + name, package), 0
        elif level and scope.get("__name__") in self.folder.names:
            raise ImportError("attempted relative import with no known parent package")
        if not level and self.is_in_folder(name):
            self._after_import()
            return self.folder.load(name, fromlist or (), scope.get("__name__"))
        self.check(name, fromlist or (), level)
        module = __import__(name, fromlist=fromlist or ())
        if implied := standard_modules.IMPLIED.get(name.partition(".")[0]):
            __import__(implied)
        self.imported[name] = None
        self._after_import()
        return self.substitutes.get(name if fromlist else name.partition(".")[0], module)

    def module(self, name: str) -> ModuleType:
        """Import a module as a snippet would, and return it in place of its top-level package."""
        return self.load(name, fromlist=["__name__"])

    def statement_for(self, name: str) -> str | None:
        """Return the import statement that defines `name`, if it is a commonly forgotten one."""
        if name in standard_modules.COMMON or name in self._allowed or name in self.host_modules:
            return f"import {name}"
        modules = (module for module in _OFTEN_FROM if _exports(sys.modules[module], name))
        return next((f"from {module} import {name}" for module in modules), None)

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return self.module(importlib.util.resolve_name(name, package))

    def _reload(self, module: ModuleType) -> ModuleType:
        if (name := getattr(module, "__name__", "")) not in self.folder.names:
            return importlib.reload(module)
        self.folder.forget([name])
        return self.module(name)

    def is_in_folder(self, name: str) -> bool:
        top = name.partition(".")[0]
        return top not in self.host_modules and self.folder.has(top)

    def check(self, name: str, wanted: Sequence[str], level: int = 0) -> None:
        """Raise `ImportRefusal` unless a snippet may import the names `wanted` from a module."""
        if level:
            raise ImportRefusal("A snippet is in no package, so it cannot use a relative import.")
        if self._is_allowed(name) or name in self.host_modules or self.is_in_folder(name):
            return
        if not standard_modules.is_standard(name):
            allowed = self._allowed if self.limit is None else self.limit
            others = "".join(f", and {each}" for each in (*allowed, *self.host_modules))
            advice = f"These can: the standard modules that need no network or process{others}."
            if self.folder.finder:
                advice += f" {self.folder.why_not(name)}"
            raise self._refusal(name, wanted, advice)
        for module in (name, *(f"{name}.{part}" for part in wanted)):
            reason = standard_modules.reason_to_refuse(module)
            if reason and not self._is_allowed(module):
                raise self._refusal(module, wanted, reason)

    def _is_allowed(self, name: str) -> bool:
        return self._comes_with(name, self._allowed) and (
            self.limit is None or self._comes_with(name, self.limit)
        )

    def _comes_with(self, name: str, allowed: Sequence[str]) -> bool:
        top = name.partition(".")[0]
        return _is_among(name, allowed) or any(top in self._brought.get(n, ()) for n in allowed)

    def _refusal(self, name: str, wanted: Sequence[str], advice: str) -> ImportRefusal:
        defined = (hints.needs_no_import(each, self.interface) for each in (name, *wanted))
        message = f"'{name}' cannot be imported in the sandbox. {advice}"
        refusal = ImportRefusal(next(filter(None, defined), message))
        refusal.name = name
        return refusal


def _is_among(name: str, modules: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _import_allowed(name: str) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        raise ImportError(
            f"allow_imports names '{name}', which cannot be imported ({error}). "
            "Install it, or take it off the list."
        ) from error


def _exports(module: ModuleType, name: str) -> bool:
    return not name.startswith("_") and name in getattr(module, "__all__", vars(module))


def _with(module: ModuleType, **replacements: object) -> ModuleType:
    """Copy a module with some of its names replaced. Libraries keep using the original."""
    copy = ModuleType(module.__name__)
    later: Mapping[str, object] = {"__getattr__": lambda name: getattr(module, name)}
    vars(copy).update(vars(module), **later, **replacements)
    return copy


def _checking(getter: Callable[..., object], names: slice) -> Callable[..., object]:
    def checked(*args: Any, **kwargs: Any) -> object:
        made = getter(*args, **kwargs)
        for path in args[names]:
            for name in path.split("."):
                check_attribute(name)
        return made

    return checked
