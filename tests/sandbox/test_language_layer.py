"""The restrictions inside each interpreter, which are the second layer of defence.

For Python they only steer a snippet away from mistakes. The kernel is the security boundary.
"""

import pytest
from lupa.lua54 import LuaRuntime

from sandbox import Sandbox


@pytest.mark.parametrize(
    "code",
    [
        "import os; os.listdir('/')",
        "import sys; sys._getframe().f_globals",
        "from os import path; path.exists('/')",
        "import ctypes",
        "import _socket",
        "from http import client",
        "from . import x",
        "import importlib; importlib.import_module('socket')",
        "import builtins; builtins.getattr(print, '__globals__')",
        "import urllib.request",
        "__import__('socket')",
        "__import__('socket', globals(), locals(), [], 0)",
        "__builtins__",
        "().__class__.__base__.__subclasses__()",
        "print.__globals__",
        "(lambda: 1).__code__",
        "len.__self__",
        "(lambda: 1).__code__.co_code",
        "print.__getattribute__('__globals__')",
        "try: 1/0\nexcept Exception as e: e.__traceback__.tb_frame.f_globals",
        "(x for x in ()).gi_frame",
        "try: 1/0\nexcept Exception as e: e.__traceback__.tb_frame",
        "getattr(print, '__glob' + 'als__')",
        "setattr(lambda: 1, '__code__', None)",
        "object.__getattribute__(print, '__globals__')",
        "import operator; operator.attrgetter('__call__.__globals__')",
        "import operator; operator.methodcaller('__subclasses__')",
        "match print:\n case object(__globals__=g): pass",
        "from json import __builtins__",
        "f'{print.__globals__}'",
        "exec('import subprocess')",
        "exec('import subprocess', {})",
        "eval('().__class__.__base__.__subclasses__()')",
        "import builtins; builtins.eval('print.__globals__')",
        "compile('print.__globals__', '', 'eval')",
        "import ast; compile(ast.parse('print.__globals__'), '', 'exec')",
        "import random; random._os.system('true')",
        "import uuid; uuid.os.listdir('/')",
        "import io; io.open('/dev/null')",
        "breakpoint()",
    ],
)
async def test_python_refuses_the_ways_inside(python, code):
    assert (await python.run(code)).error.kind == "refused"


@pytest.mark.parametrize(
    "code",
    [
        "type.__dict__['__subclasses__']",
        "vars(type)['__subclasses__']",
        "getattr(type, '__dict__')['__subclasses__']",
    ],
)
async def test_python_leaves_out_what_would_lead_inside(python, code):
    assert (await python.run(code)).error.message.startswith("KeyError")


async def test_a_refused_import_can_be_caught_as_an_import_error(python):
    assert (await python.run("try: import numpy\nexcept ImportError: n = 0\nn")).value == 0


async def test_lua_has_exactly_these_globals(lua):
    names = await lua.run("local t = {}; for k in pairs(_G) do t[#t + 1] = k end; return t")
    assert " ".join(sorted(names.value)) == (
        "_G _VERSION assert collectgarbage coroutine error getmetatable ipairs json last_calls "
        "load math next os pairs parallel_find parallel_map pcall print rawequal rawget rawlen "
        "rawset require select setmetatable show string table tonumber tostring type utf8 xpcall"
    )
    assert sorted((await lua.run("os")).value) == ["clock", "date", "difftime", "time"]


async def test_lua_loads_text_into_the_same_globals_and_never_bytecode(lua):
    assert (await lua.run("x = 2; return load('return x, io')()")).value == [2, None]
    assert "binary chunk" in (await lua.run("select(2, load('\\27Lua', 'c', 'b'))")).value
    assert (await lua.run("string.dump or ('').dump")).value is None


@pytest.mark.parametrize(
    "arguments",
    [
        "'return +'",
        "'return +', '=name'",
        "function() error('no', 0) end",
        "function() error(7) end",
        "function() return {} end",
        "'return 1', 'c', 'b'",
        "'return 1', 'c', ''",
        "'return 1', 'c', 't'",
        "'return 1', 'c', 'bt'",
        "'return 1', 'c', {}",
        "'\\27Lua', 'c', 't'",
        "'return x', 'c', nil, {x = 5}",
        "'return x', 'c', 't', nil",
        "nil",
        "'return 1', {}",
    ],
)
async def test_luas_load_behaves_as_in_the_plain_interpreter(lua, arguments):
    code = f"""
        local ok, loaded, problem = pcall(load, {arguments})
        if type(loaded) == "function" then ok, loaded = pcall(loaded) end
        return ok, loaded, problem
    """
    assert (await lua.run(code)).value == list(LuaRuntime().execute(code))


async def test_a_failed_load_gives_its_message_as_text(lua):
    result = await lua.run("load(function() error('no', 0) end)")
    assert result.value == [None, "no"]


@pytest.mark.parametrize("mode", [None, "b", "bt", "tb"])
async def test_valid_bytecode_is_refused_in_every_mode(lua, mode):
    code = LuaRuntime(encoding=None).eval("string.dump(function() return 1 end)")
    reader = "function() local piece = code; code = nil; return piece end"
    for source in ("code", reader):
        result = await lua.run(f"load({source}, 'c', mode)", inputs={"code": code, "mode": mode})
        assert result.value[0] is None and "loads only text" in result.value[1]


async def test_python_has_no_command_line_arguments(python):
    assert (await python.run("import sys; sys.argv, sys.orig_argv")).value == [[""], []]


async def test_no_python_object_is_reachable_from_lua():
    def fail():
        raise ValueError

    walk = """
        local kinds, seen = {}, {}
        local function visit(v)
          kinds[type(v)] = true
          if type(v) ~= "table" or seen[v] then return end
          seen[v] = true
          visit(getmetatable(v))
          for key, item in next, v do visit(key); visit(item) end
        end
        visit{_G, getmetatable(""), Host.get(), {pcall(fail)}, {pcall(json.decode, "{")}}
        return kinds
    """
    functions = {"fail": fail, "Host": {"get": lambda: {"a": [b"", None]}}}
    async with Sandbox("lua", functions=functions) as box:
        kinds = (await box.run(walk)).value
    assert kinds.keys() == {"nil", "boolean", "number", "string", "table", "function"}


async def test_a_snippet_that_wrecks_luas_library_does_not_wreck_the_sandbox():
    wreck = """
        for _, library in ipairs{string, table, math, utf8} do
          for name in pairs(library) do library[name] = nil end
        end
        setmetatable(_G, {__index = error, __newindex = error}); type, pairs, tostring = nil
    """
    async with Sandbox("lua", functions={"echo": lambda x: x}) as box:
        assert (await box.run(wreck)).error is None
        result = await box.run("print({x}); return echo({x, 1.5})", inputs={"x": "é"})
    assert (result.value, result.output) == (["é", 1.5], '["é"]\n')
