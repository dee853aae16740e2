"""Runs Python snippets in one namespace, which is kept from run to run."""

import gc
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

from msgspec import Raw

from sandbox._guest import hints
from sandbox._guest.channel import Channel
from sandbox._guest.missing_files import MissingFiles
from sandbox._guest.mistakes import OTHER, Names
from sandbox._guest.python.concurrency import runs
from sandbox._guest.python.host import modules as host_modules
from sandbox._guest.python.host.functions import Function, Namespace, call_host, last_calls_function
from sandbox._guest.python.host.pictures import Pictures
from sandbox._guest.python.host.results import pack_result, pack_variable
from sandbox._guest.python.language import checking
from sandbox._guest.python.language.awaited_calls import WRAP_THE_CALL, may_await_a_plain_call
from sandbox._guest.python.language.bytecode import note_source
from sandbox._guest.python.language.folder_modules import FILE_PREFIX
from sandbox._guest.python.language.imports import Importer
from sandbox._guest.python.language.library import checked_getattr, snippet_builtins
from sandbox._guest.python.language.policy import IMPORT, Refusal, compile_snippet
from sandbox._guest.python.language.reading import effects_of_earlier_code
from sandbox._guest.python.packages.import_hooks import ImportHooks
from sandbox._guest.python.packages.tables import print_all_columns
from sandbox._guest.python.saving.definitions import MAIN, Definitions, variables_in
from sandbox._guest.python.saving.format_2 import PythonFormat2
from sandbox._guest.python.saving.lost_variables import stopping_at
from sandbox._guest.python.saving.names import KnownNames
from sandbox._guest.python.saving.state import PythonState
from sandbox._guest.python.script import MainModule
from sandbox._guest.python.stdlib.clocks import read_clocks_from
from sandbox._guest.python.stdlib.library_files import LibraryFiles
from sandbox._guest.python.stdlib.module_finder import ModuleFinder
from sandbox._guest.python.stdlib.outside import Outside
from sandbox._guest.python.stdlib.randomness import Randomness
from sandbox._guest.python.stdlib.streams import OpenFiles, Streams
from sandbox._wire.exact import MarkingCopier
from sandbox._wire.forking import GuestConfig
from sandbox._wire.messages import (
    ENDS_SNIPPET,
    READ_VARIABLE,
    CheckCode,
    CodeChecked,
    Done,
    Failure,
    Interface,
    RunCode,
)
from sandbox._wire.packing import pack, unpack

_SOURCES = ("<snippet ", "<setup>", host_modules.FILE_PREFIX, FILE_PREFIX)
_RAISED_BEFORE_AWAIT = "This call was made at once, so a later `await` could not get its error."
# With the inherited heap frozen, the usual 700 would set off full collections far too often.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 5000


class PythonInterpreter:
    REHEARSAL = b"x = {'a': 0}\nfor y in range(1):\n    x['a'] += tool(y + 1, b=y)\nx", b"del x, y"

    def __init__(self, config: GuestConfig, channel: Channel) -> None:
        sys.argv, sys.orig_argv = [""], []  # they held the fork server's own arguments
        read_clocks_from(channel.tape)
        self._randomness = Randomness(channel.tape)
        prelude = runpy.run_path(config.prelude) if config.prelude else {}
        self._channel = channel
        runs.install(channel)
        self._importer = Importer(config.imports, self._after_import)
        self._randomness.watch_packages()  # this looks at which ones the importer has loaded
        hooks = ImportHooks()
        self._pictures = Pictures(channel, hooks)
        print_all_columns(hooks)
        if config.packages:
            hooks.install()
        self._adapters = prelude.get("ADAPTERS", {}) | {ENDS_SNIPPET: self._ending}
        self._dataframes = config.dataframes
        self._marker = b""
        library_files = LibraryFiles(channel)
        ModuleFinder(library_files).install()
        if config.lacks_landlock:
            library_files.install()
        streams = Streams(channel)
        self._missing_files = MissingFiles()
        self._open_files = OpenFiles(self._missing_files) if config.folder else None
        self._outside = Outside(channel, config)
        self._outside.guard_loaded_modules()
        self._main = MainModule()
        builtins = snippet_builtins(
            channel,
            {"print": streams.printer(), "__import__": self._importer, IMPORT: self._importer.load},
        )
        self._importer.substitute(builtins)
        self._importer.substitute(self._main.atexit_module())
        self._builtins = vars(builtins)
        self._builtins["show"] = self._pictures.show
        self._builtins["display"] = self._pictures.display
        self._builtins["last_calls"] = last_calls_function(channel, config.dataframes)
        self._builtins.update(runs.BUILTINS)
        self._standard_builtins = dict(self._builtins)
        self._globals = self._main.globals
        self._globals["__builtins__"] = self._builtins
        self._filename = ""
        """The current snippet's. It is empty in a call, for which any snippet is current."""
        self._names = KnownNames(self._importer, self._builtins, prelude)
        self._definitions = Definitions(self._names, self._globals)
        self.state = PythonState(self._definitions, self._importer, self._randomness, config)
        self.old_format = PythonFormat2(
            self._definitions, prelude.get("KINDS", ()), config.dataframes
        )
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)

    def _after_import(self) -> None:
        self._outside.guard_loaded_modules()
        self._main.after_import()
        self._names.scan_new_modules()

    def after_fork(self) -> None:
        if self._open_files:
            self._importer.folder.install(self._builtins, lambda: self._channel.is_between_runs)

    def reseed(self, seed: bytes) -> None:
        self._randomness.reseed(seed)

    def declare(self, interface: Interface) -> None:
        for name in (*self._importer.interface.namespaces, *self._importer.interface.functions):
            if name in self._standard_builtins:
                self._builtins[name] = self._standard_builtins[name]
            else:
                self._builtins.pop(name, None)
        self._importer.interface = interface
        self._names.host.clear()
        host = partial(call_host, self._channel, self._dataframes)
        for name in interface.namespaces:
            self._define(name, Namespace(name, hints.usage(name, interface)))
        for name, adapter in interface.functions.items():
            call = partial(host, name)
            self._define(
                name, Function(name, self._adapters[adapter](call, host) if adapter else call)
            )

    def _ending(self, call: Callable[..., Any], host: object) -> Callable[..., Any]:
        """Adapt a function that ends the snippet. What it is given stands for the run's value."""

        def ending(*args: object, **kwargs: object) -> Any:
            self._pictures.show_open_figures()  # the host takes no image afterwards
            if self._marker:
                copier = MarkingCopier(self._marker, False, 1, self._dataframes)
                args, kwargs = copier.copy(args), copier.copy(kwargs)
            return call(*args, **kwargs)

        return ending

    def _define(self, name: str, value: object) -> None:
        namespace, _, member = name.rpartition(".")
        (vars(self._builtins[namespace]) if namespace else self._builtins)[member] = value
        self._names.host[name] = value

    def set_up(self, code: bytes, modules: Mapping[str, bytes]) -> Failure | None:
        if modules:
            finder = host_modules.HostModules(modules, self._builtins, self._definitions.record)
            try:
                finder.install()
            except Refusal as refusal:
                return checking.compile_failure(refusal)
            self._importer.host_modules = finder.names
        self._filename = "<setup>"
        done = self._compile_and_execute(code.decode(), wants_value=False)
        self._definitions.record(MAIN, self._globals, code)
        return done.failure

    def check(self, request: CheckCode) -> CodeChecked:
        self._importer.limit = None
        names = Names(request, self._importer.interface, self._look_up, self._globals.__contains__)
        effects = partial(effects_of_earlier_code, _SOURCES, self._globals)
        return checking.check(request, self._importer, names, self._undefined, effects)

    def _look_up(self, path: str) -> str | None:
        name, _, member = path.partition(".")
        scope = self._globals if name in self._globals else self._builtins
        if member:
            scope, name = vars(scope[name]), member
        if name not in scope:
            return None
        value = scope[name]
        own_name: str = value.__name__ if type(value) in (Function, Namespace) else OTHER
        return own_name if self._names.host.get(own_name) is value else OTHER

    def run(self, request: RunCode) -> Done:
        self._importer.limit, self._marker = request.imports, request.marker
        if not request.lost:
            return self._run(request)
        stop = self._channel.stop_at_lost_variable
        with stopping_at(request.lost, stop, self._globals, self._importer.host_modules):
            return self._run(request)

    def _run(self, request: RunCode) -> Done:
        """Set the inputs, run the code or the function, and note which variables it assigned."""
        self._globals.update(unpack(request.inputs))
        self._randomness.begin_run()
        self._pictures.begin_run(request.is_format_2)
        self._missing_files.begin_run()
        self._importer.folder.forget_changed()
        # Python shows a warning once for each line number, and each snippet starts again at line 1.
        self._globals.pop("__warningregistry__", None)
        variables = self._definitions.named_variables
        before = {name: id(value) for name, value in variables().items()}
        if request.function:
            self._filename = ""
            self._main.resume()
            done = self._outcome_of(partial(self._call, request))
        else:
            self._filename = f"<snippet {request.number}>"
            request.inputs = request.arguments = Raw()
            done = self._compile_and_execute(request.code.decode())
        if note := self._importer.folder.outdated.report(request.function, request.code):
            self._channel.print(note.encode(errors="replace"))
        done.assigned = sorted(n for n, value in variables().items() if before.get(n) != id(value))
        return done

    def _call(self, request: RunCode) -> bytes:
        args, kwargs = unpack(request.arguments)
        request.inputs = request.arguments = Raw()
        if request.function == READ_VARIABLE:
            variables = self._definitions.named_variables()
            return pack_variable(variables, self._dataframes, self._marker, *args)
        function = self._find_function(request.function)
        value = runs.call(function, *args, **kwargs)
        del args, kwargs  # encoding the value may need their memory
        return self._packed(value)

    def _find_function(self, name: str) -> Any:
        first, *rest = name.split(".")
        variables = self._definitions.named_variables()
        modules = [each for each in self._importer.host_modules if name.startswith(f"{each}.")]
        if first in variables:
            found = variables[first]
        elif modules:
            found = self._importer.module(modules[-1])
            rest = name.removeprefix(f"{modules[-1]}.").split(".")
        else:
            functions = (each for each, value in variables.items() if callable(value))
            raise NameError(hints.no_function(name, functions))
        for attribute in rest:
            found = checked_getattr(found, attribute)
        if not callable(found):
            raise TypeError(f"'{name}' is not a function: its type is {type(found).__name__}")
        return found

    def _compile_and_execute(self, code: str, wants_value: bool = True) -> Done:
        try:
            snippet = compile_snippet(code, self._filename)
        except checking.COMPILE_ERRORS as error:
            return Done(failure=checking.compile_failure(error))
        note_source(snippet, code)
        self._main.begin(self._filename, code)

        def evaluate() -> bytes:
            value = runs.evaluate(snippet, self._globals)
            return self._packed(value if wants_value else None)

        return self._outcome_of(evaluate, code)

    def _outcome_of(self, evaluate: Callable[[], bytes], code: str = "") -> Done:
        gc.enable()
        try:
            return Done(Raw(self._execute(evaluate)))
        except MemoryError:
            raise
        except BaseException as error:
            return Done() if self._channel.halted else Done(failure=self._failure(error, code))
        finally:
            # A collection between runs could run a snippet's __del__ when no deadline applies.
            gc.disable()

    def _execute(self, evaluate: Callable[[], bytes]) -> bytes:
        try:
            return evaluate()
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
            return pack(None)
        finally:
            has_failed = sys.exception() is not None
            try:
                self._main.end()
            finally:
                runs.end_run(has_failed)
            if self._filename != "<setup>" and not isinstance(sys.exception(), MemoryError):
                self._pictures.end_run()
            if self._open_files:
                self._open_files.flush()

    def _packed(self, value: object) -> bytes:
        self._pictures.show_value(value)
        return pack_result(value, self._dataframes, self._marker)

    def _failure(self, error: BaseException, source: str) -> Failure:
        stack = [
            hints.StackEntry(
                line, code.co_name.removeprefix("<module>"), _source_of(code.co_filename)
            )
            for frame, line in traceback.walk_tb(error.__traceback__)
            if (code := frame.f_code).co_filename.startswith(_SOURCES)
        ]
        kind, message = self._explain(error)
        if _is_from_plain_call(error) and may_await_a_plain_call(source):
            message += f"\n{_RAISED_BEFORE_AWAIT} {WRAP_THE_CALL}."
        return hints.failure(kind, message, stack[::-1], self._filename[1:-1])

    def _explain(self, error: BaseException) -> tuple[str, str]:
        if isinstance(error, Refusal):
            return "refused", str(error)
        if type(error) is NameError and error.name:
            return "runtime", f"NameError: {self._undefined(error.name)}"
        try:
            text = str(error)
        except Exception:
            text = "(its __str__ failed)"
        if type(error) is AttributeError and error.name:
            public = (name for name in dir(type(error.obj)) if not name.startswith("_"))
            suggestion = hints.nearest(error.name, [*public, *getattr(error.obj, "__dict__", ())])
            text += suggestion and f".{suggestion}"
        text += self._outside.advice(error, text)
        if self._open_files and (hint := self._about_files(error, text)) not in text:
            text += f". {hint}"
        return "runtime", f"{type(error).__name__}: {text}".removesuffix(": ")

    def _about_files(self, error: BaseException, text: str) -> str:
        if type(error) is AttributeError and type(error.obj) is ModuleType:
            return self._importer.folder.name_clash(error.obj.__name__)
        if type(error) is ImportError and error.name:
            return self._importer.folder.name_clash(error.name)
        if isinstance(error, FileNotFoundError) and isinstance(error.filename, str):
            return self._missing_files.for_path(error.filename)
        return self._missing_files.for_message(text)

    def _undefined(self, name: str) -> str:
        if statement := self._importer.statement_for(name):
            return f"'{name}' is not defined. Write `{statement}` first."
        known = filter(str.isidentifier, variables_in(self._builtins) | variables_in(self._globals))
        return hints.undefined(name, known, self._importer.interface)


def _source_of(filename: str) -> str:
    is_file = filename.startswith(FILE_PREFIX)
    return f"file {filename.removeprefix(FILE_PREFIX)}" if is_file else filename[1:-1]


def _is_from_plain_call(error: BaseException) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        caller.co_filename.startswith(_SOURCES) and called is Function.__call__.__code__
        for caller, called in pairwise(codes)
    )
