"""What is public stays as it was released, is documented, and raises errors that can be caught."""

import ast
import importlib
import inspect
import itertools
import json
import pkgutil
import re
import sys
import textwrap
import threading
import traceback
from pathlib import Path

import pytest

import orchestrator
import sandbox
from orchestrator import Agent, Orchestrator, OrchestratorError, QueueFull
from orchestrator.testing import ScriptedModel
from sandbox import SandboxError
from tests.agents import Held
from tests.api.surface import NOT_CONSTRUCTED, exports, members, surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def accepts_every_call(now, released):
    """Whether every call that fitted the released parameters still fits."""
    by_position = [p for p in released if not p.startswith("*")]
    kept = all(p in now or f"{p}=" in now for p in released)
    in_place = [p.rstrip("=") for p in now[: len(by_position)]] == [
        p.rstrip("=") for p in by_position
    ]
    return kept and in_place and all(p.endswith("=") for p in now if p not in released)


def test_every_released_name_and_parameter_is_still_there():
    now = surface()
    assert RELEASED.keys() - now.keys() == set()
    changed = {
        name: (released, now[name])
        for name, released in RELEASED.items()
        if released is not None and not accepts_every_call(now[name] or [], released)
    }
    assert changed == {}


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        (["a", "b=", "c=", "*k=", "*new="], True),
        (["a=", "b=", "*k="], True),
        (["b=", "a", "*k="], False),
        (["a", "b", "*k="], False),
        (["a", "new=", "b=", "*k="], False),
        (["a", "b=", "*renamed="], False),
        (["a", "b=", "*k=", "*required"], False),
    ],
)
def test_that_check_tells_an_addition_from_a_break(now, accepted):
    assert accepts_every_call(now, ["a", "b=", "*k="]) == accepted


def documented_fields(kind):
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body
    return {
        field.target.id
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def test_every_public_name_and_member_has_a_docstring():
    # `Config` documents the settings, and `Outcome` the attributes that tell its two kinds apart.
    elsewhere = {f"RunOptions.{name}" for name in orchestrator.Config.model_fields}
    elsewhere |= {"Ok.ok", "Ok.reason", "Cancel.ok", "Cancel.value"}
    missing = []
    for name, value in exports():
        if callable(value) and not value.__doc__:
            missing.append(name)
        for member, owner in members(value).items() if inspect.isclass(value) else ():
            if member in vars(owner).get("__annotations__", ()):
                has_one = member in documented_fields(owner)
            else:
                has_one = inspect.getdoc(getattr(owner, member))
            if not has_one and f"{value.__name__}.{member}" not in elsewhere:
                missing.append(f"{name}.{member}")
    assert missing == []


def test_the_docstring_of_each_function_and_constructor_names_its_parameters():
    unnamed = []
    for name, value in exports():
        functions = {name: value} if inspect.isfunction(value) else {}
        if inspect.isclass(value) and value.__name__ not in NOT_CONSTRUCTED:
            functions = {f"{name}.__init__": vars(value).get("__init__")}
        if value in (Orchestrator, orchestrator.Chat, orchestrator.Context):
            functions |= {f"{name}.{member}": getattr(value, member) for member in members(value)}
        for label, function in functions.items():
            if inspect.isfunction(function) and function.__code__.co_filename.endswith(".py"):
                text = f"{value.__doc__} {function.__doc__}"
                wanted = inspect.signature(function).parameters.values()
                unnamed += [
                    f"{label}({p.name})"
                    for p in wanted
                    if p.name != "self"
                    and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
                    and not re.search(rf"\b{p.name}\b", text)
                ]
    assert unnamed == []


def test_every_error_that_can_reach_a_user_is_exported_and_has_one_of_the_two_bases():
    # Each of these is caught inside the library, or is turned into an error of a snippet.
    internal = {"CancelCall", "DelegationError", "GuestLost", "SessionExpired", "ToolError"}
    internal |= {"TooManySessions", "Uncheckable"}
    internal |= {"Denied", "Interrupted", "Paused", "Unreplayable"}
    modules = [
        importlib.import_module(module.name)
        for package in (orchestrator, sandbox)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        if not re.search(r"__main__|\._guest|\.prelude", module.name)
    ]
    errors = {
        value
        for module in modules
        for value in vars(module).values()
        if inspect.isclass(value)
        and issubclass(value, BaseException)
        and value.__module__ == module.__name__
    }
    exported = [value for _, value in exports()]
    assert {error.__name__ for error in errors if error not in exported} == internal
    assert all(issubclass(e, OrchestratorError | SandboxError) for e in errors if e in exported)


async def test_a_cast_to_a_chat_with_a_full_queue_raises_queue_full():
    async with Orchestrator() as orc:
        chat = await orc.start(Held())
        for _ in range(101):
            await chat.cast("wait")
        with pytest.raises(QueueFull, match="100 messages"):
            await chat.cast("one more")


def test_the_way_from_run_to_the_provider_has_at_most_14_frames_of_ours():
    packages = tuple(str(Path(package.__file__).parent) for package in (orchestrator, sandbox))
    caller, ours = threading.get_ident(), []

    def reply(request):
        # The caller's thread is blocked in `run`, and the work is on the background loop.
        stack = [*traceback.extract_stack(sys._current_frames()[caller])]
        stack += traceback.extract_stack()
        ours.extend(
            frame.name
            for frame in stack
            if frame.filename.startswith(packages) and not frame.filename.endswith("testing.py")
        )
        return "done"

    class Lead(Agent):
        """You answer."""

    assert orchestrator.run(Lead, "go", model=ScriptedModel(reply)).value == "done"
    assert ours[0] == "run" and ours[-1] == "request" and len(ours) <= 14, " ".join(ours)
