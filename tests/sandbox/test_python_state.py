"""A new guest has exactly the old one's Python variables, or names those that it lacks."""

import importlib.util
from importlib import metadata

import pytest

from sandbox import Limits, Sandbox
from tests.processes import SPIN
from tests.recording import Recorder, Sessions

# Each has a snippet that makes state, one that uses it, and the value of the second.
EXACT = {
    "closures that share a cell": (
        "def make():\n n = 0\n def up():\n  nonlocal n; n += 1\n return up, lambda: n\n"
        "up, get = make(); up()",
        "up(); get()",
        2,
    ),
    "a closure that holds itself": (
        "def make():\n def f(n): return n and n + f(n - 1)\n return f\ng = make()",
        "g(3)",
        6,
    ),
    "a function and the globals": ("k = 1\ndef f(): return k", "k = 5\nf()", 5),
    "a mutable default": (
        "def f(x, seen=[], *, k={}) -> int:\n 'doc'\n seen.append(x); return seen\n"
        "held = f(1); f.tag = 3",
        "[f(2) is held, held, f.tag, f.__doc__, list(f.__annotations__)]",
        [True, [1, 2], 3, "doc", ["return"]],
    ),
    "decorators": (
        "import functools, contextlib\n"
        "@contextlib.contextmanager\ndef opened(): yield 1\n"
        "@functools.singledispatch\ndef kind(x): return 'any'\n"
        "kind.register(int, lambda x: 'int')\nhalf = functools.partial(pow, exp=0.5)",
        "with opened() as one: pass\n[one, kind(1), kind(''), half(4)]",
        [1, "int", "any", 2],
    ),
    "a cache": (
        "import functools\nmade = []\n@functools.lru_cache(2, typed=True)\n"
        "def f(a, b=0): made.append(a); return [a]\nf(1); first = f(2, b=3); f(1); f(2, b=3); f(1)",
        "[f(2, b=3) is first, f(7), f(1), made, list(f.cache_info()), f.__name__]",
        [True, [7], [1], [1, 2, 7, 1], [4, 4, 2, 2], "f"],
    ),
    "a cache with no bound": (
        "from functools import cache\n@cache\n"
        "def fib(n): return n if n < 2 else fib(n-1) + fib(n-2)"
        "\nfib(30)",
        "[fib(31), list(fib.cache_info())]",
        [1346269, [30, 32, None, 32]],
    ),
    "inheritance": (
        "class A:\n count = 0\n def __init__(self): A.count += 1\n def f(self): return 'a'\n"
        " @property\n def p(self): return 1\n @classmethod\n def c(cls): return cls.__name__\n"
        " @staticmethod\n def s(): return 2\n"
        "class B(A):\n def f(self): return super().f() + 'b'\nb = B(); bound = b.f",
        "[bound(), b.p, b.c(), b.s(), A.count, type(b) is B, bound.__self__ is b,"
        " [name for name in vars(A) if name[0] != '_']]",
        ["ab", 1, "B", 2, 1, True, True, ["count", "f", "p", "c", "s"]],
    ),
    "hooks that ran once": (
        "log = []\nclass Meta(type):\n def __init__(cls, *a, **k): log.append('meta')\n"
        "class Base(metaclass=Meta):\n def __init_subclass__(cls, tag): log.append(tag)\n"
        " def __new__(cls): log.append('new'); return super().__new__(cls)\n"
        " def __getstate__(self): return {}\n"
        "class Child(Base, tag='t'): pass\nc = Child(); c.x = 1",
        "class Other(Base, tag='u'): pass\n[log, c.x]",
        [["meta", "t", "meta", "new", "u", "meta"], 1],
    ),
    "annotations that name what their class has": (
        "import abc, dataclasses, typing\nclass A(abc.ABC):\n Kind = int\n n: Kind\n"
        " def f(self, n: Kind): pass\n@dataclasses.dataclass(slots=True)\nclass S:\n n: int",
        "[*map(typing.get_type_hints, (A, A.f, S))] == [{'n': int}] * 3",
        True,
    ),
    "slots": (
        "class P:\n __slots__ = ('x', '__y', 'z')\n def __init__(self): self.x = self.__y = None\n"
        "p = P()",
        "[p.x, p._P__y, hasattr(p, 'z'), hasattr(p, '__dict__')]",
        [None, None, False, False],
    ),
    "an instance's dict": (
        "class A:\n def __getattr__(self, name): return self.inner[name]\n"
        "a = A(); a.inner = {'k': 1}; d = vars(a)",
        "d['x'] = 2\n[a.x, a.k]",
        [2, 1],
    ),
    "a set of instances in their class": (
        "class A:\n every = set()\n def __hash__(self): return self.n\n"
        " def __eq__(self, o): return self.n == o.n\na = A(); a.n = 4; A.every.add(a)",
        "b = A(); b.n = 4\nb in A.every",
        True,
    ),
    "dataclasses": (
        "from dataclasses import *\n@dataclass(frozen=True, order=True, slots=True)\n"
        "class P:\n x: int\n tags: tuple = field(default_factory=tuple)\nps = {P(1): 'one'}",
        "[ps[P(1)], repr(replace(P(1), x=2)), P(1) < P(2), asdict(P(3))]",
        ["one", "P(x=2, tags=())", True, {"x": 3, "tags": []}],
    ),
    "enums": (
        "import enum\nclass C(enum.Enum):\n R = 1; G = 2; ALIAS = 1\n"
        " def f(self): return self.name\n"
        "class F(enum.IntFlag):\n A = 1; B = 2\nclass S(enum.StrEnum):\n X = 'x'\n"
        "held = {C.G: F.A | F.B}",
        "[C(1).f(), C.ALIAS is C.R, held[C['G']] is F(3), [c.value for c in C], S('x') + 'y']",
        ["R", True, True, [1, 2], "xy"],
    ),
    "named tuples and typing": (
        "from typing import *\nimport collections\nN = collections.namedtuple('N', 'a b')\n"
        "class M(NamedTuple):\n a: int = 1\nclass D(TypedDict):\n k: Optional['M']\n"
        "T = TypeVar('T'); Id = NewType('Id', int)\nclass Box(Generic[T]): pass\n"
        "n, box = N(1, [2]), Box[int]()\nx: int = 1",
        "[repr(n._replace(a=0)), M().a, D(k=1), Box.__parameters__ == (T,), "
        "Id(3), type(box) is Box]",
        ["N(a=0, b=[2])", 1, {"k": 1}, True, 3, True],
    ),
    "abstract classes": (
        "import abc\nclass A(abc.ABC):\n @abc.abstractmethod\n def f(self): ...\nA.register(int)",
        "try: A()\nexcept TypeError: r = 'abstract'\n[r, isinstance(1, A), isinstance('', A)]",
        ["abstract", True, False],
    ),
    "subclasses of containers": (
        "from collections import *\nclass L(OrderedDict):\n def __init__(self, n): self.n = n\n"
        " def __setitem__(self, k, v): super().__setitem__(k, v + 1)\n"
        "class D(defaultdict):\n def __init__(self): super().__init__(lambda: 7)\n"
        "class S(str):\n def __new__(cls, a, b): return super().__new__(cls, a + b)\n"
        "l = L(3); l['a'] = l['b'] = 1; l.move_to_end('a'); d = D(); s = S('a', 'b')",
        "[l.n, list(l.items()), d[0], s + '', type(s).__name__]",
        [3, [["b", 2], ["a", 2]], 7, "ab", "S"],
    ),
    "exceptions": (
        "class E(OSError):\n def __init__(self, a, b): super().__init__(2, a); self.b = b\n"
        "try:\n try: 1 / 0\n except Exception as first: raise E('a', 'b') from first\n"
        "except E as e: error = e",
        "[str(error), error.b, error.errno, repr(error.__cause__), error.__traceback__.tb_lineno]",
        ["[Errno 2] a", "b", 2, "ZeroDivisionError('division by zero')", 5],
    ),
    "a host's error": (
        "try: fail()\nexcept KeyError as e: errors = [e]",
        "[str(errors[0]), isinstance(errors[0], KeyError)]",
        ["'k'", True],
    ),
    "a long chain": (
        "class Node: pass\nhead = None\n"
        "for n in range(20_000): node = Node(); node.n, node.next, head = n, head, node",
        "total = 0\nwhile head: total, head = total + head.n, head.next\ntotal",
        199_990_000,
    ),
    "views and iterators": (
        "import types\nd = {'a': 1, 'b': 2}; keys = d.keys(); proxy = types.MappingProxyType(d)\n"
        "values = iter(d.values()); next(values); items = [1]; it = "
        "iter(items); z = zip('ab', 'cd')",
        "d['b'] = 5; items.append(2); rest = list(values); d['c'] = 3\n"
        "[list(keys), proxy['c'], rest, list(it), list(z)]",
        [["a", "b", "c"], 3, [5], [1, 2], [["a", "c"], ["b", "d"]]],
    ),
    "the order of sets": (
        "s = set(range(100))\nfor i in range(100):\n if i not in (3, 33, 64, 98): s.remove(i)\n"
        "nested = [{'k': frozenset(s)}, {'one', 'two', 'three', 'four', 'five', 'six'}]\n"
        "before = repr(nested)",
        "s.add(40)\n[list(s), repr(nested) == before]",
        [[3, 33, 40, 64, 98], True],
    ),
    "imports": (
        "import xml.dom.minidom, os.path as p, operator\nfrom sys import stdout\n"
        "from random import randint, seed\nfrom asyncio import gather\nsay, tool = print, echo",
        "import sys, random\nseed(1); a = randint(0, 10**9); random.seed(1)\n"
        "[xml.dom.minidom.parseString('<a/>').firstChild.tagName, p.basename('a/b'), tool(1),"
        " stdout is sys.stdout, a == random.randint(0, 10**9), say is print]",
        ["a", "b", 1, True, True, True],
    ),
    "the decimal context": (
        "import decimal\ncontext = decimal.getcontext(); context.prec = 3",
        "a = str(decimal.Decimal(1) / 3); context.prec = 2\n[a, str(decimal.Decimal(1) / 3)]",
        ["0.333", "0.33"],
    ),
    "a seeded generator": (
        "import random\nrandom.seed(5); random.random(); own = random.Random(2); own.random()",
        "[random.randrange(1000), own.randrange(1000)]",
        [759, 970],
    ),
    "a logger": (
        "import io, logging\ntext = io.StringIO(); log = logging.getLogger('a')\n"
        "log.addHandler(logging.StreamHandler(text)); log.setLevel('INFO'); log.info('one')",
        "logging.getLogger('a').info('two')\ntext.getvalue()",
        "one\ntwo\n",
    ),
    "locks, weak references and structs": (
        "import threading, weakref, struct\nclass A: pass\na = A(); a.lock = threading.Lock()\n"
        "r = weakref.ref(a); dead = weakref.ref(A()); s = struct.Struct('>H')",
        "with a.lock: pass\n[r() is a, dead(), s.size]",
        [True, None, 2],
    ),
    "code from exec": (
        "scope = {'k': 2}\nexec('def f(n):\\n try: return n * k\\n"
        " except TypeError: return 0', scope)"
        "\ng = globals()",
        "scope['k'] = 3; g['made'] = 1\n[scope['f'](2), scope['f'](None), made]",
        [6, 0, 1],
    ),
    "a function's source": (
        "x = 1\n\ndef f(a):\n    return a + 1",
        "import inspect\ninspect.getsource(f)",
        "def f(a):\n    return a + 1\n",
    ),
    "a clock": (
        "import time\nwhile time.process_time() < 0.2: pass\nstart = time.process_time()",
        "time.process_time() >= start",
        True,
    ),
}
# pandas 3 copies shared memory before it writes to it, and pandas 2 does not.
AFTER_WRITES_TO_SHARED_MEMORY = (
    [[10, 20], [10], [10, 20], [10, 20]]
    if metadata.version("pandas") < "3"
    else [[10, 2], [1], [1, 20], [1, 2]]
)
WITH_PACKAGES = {
    "views of an array": (
        "numpy",
        "import numpy as np\na = np.zeros((2, 3), order='F'); v = a[:, ::-2]; t = a.T\n"
        "o = np.array([[1], 'x'], "
        "dtype=object); ov = o[1:]; frozen = np.broadcast_to(a[0], (2, 3))\n"
        "b = bytearray(2); over = np.frombuffer(b, "
        "'u1'); big = np.arange(400_000); tail = big[-1:]",
        "v += 1; ov[0] = 'y'; over[1] = 9; tail += 1\n"
        "[t.tolist(), v.base is a, a.base, a.flags.f_contiguous, o.tolist(), list(b),"
        " frozen.flags.writeable, frozen.tolist(), int(big[-1])]",
        [
            *([[1, 1], [0, 0], [1, 1]], True, None, True, [[1], "y"], [0, 9]),
            *(False, [[1, 0, 1]] * 2, 400_000),
        ],
    ),
    "kinds of array": (
        "numpy",
        "import numpy as np\n"
        "m = np.ma.array([1, 2], mask=[0, 1]); z = np.array(5); e = np.empty(0)\n"
        "d = np.array(['2020-01-01'], 'M8[D]'); r = np.zeros(2, "
        "'i4,f8'); f = r['f1']; x = np.int8(3)"
        "\nnp.random.seed(1); np.random.rand(); rng = np.random.default_rng(0)",
        "f += 1\n[m.tolist(), z.shape, e.size, str(d[0]), r.tolist(), f'{x.dtype} {x}',"
        " int(np.random.randint(1000)), int(rng.integers(1000))]",
        [[1, None], [], 0, "2020-01-01", [[0, 1], [0, 1]], "int8 3", 908, 850],
    ),
    "DataFrames that share memory": (
        "pandas",
        "import pandas as pd\nrows = [{'n': 1, 'tags': ['a']}, {'n': 2, 'tags': []}]\n"
        "df = pd.DataFrame(rows); df.attrs['unit'] = 'kg'; part = df[:1]; column = df['n']\n"
        "index = pd.Index(column); groups = df.groupby('n'); alone = "
        "pd.Series([1.0]); a = alone.values",
        "df.loc[0, 'n'] = 10; column[1] = 20; rows[0]['tags'].append('b'); alone[0] = 4\n"
        "[df.n.tolist(), part.n.tolist(), column.tolist(), index.tolist(), df.tags[0], df.attrs,"
        " a.tolist()]",
        [*AFTER_WRITES_TO_SHARED_MEMORY, ["a", "b"], {"unit": "kg"}, [4]],
    ),
    "a time zone with a class of its own": (
        "datetime",
        "from datetime import datetime, timedelta, tzinfo\nclass Ahead(tzinfo):\n"
        "    def utcoffset(self, moment): return timedelta(hours=2)\n"
        "at = datetime(2024, 1, 1, tzinfo=Ahead())",
        "at.isoformat()",
        "2024-01-01T00:00:00+02:00",
    ),
    "a sample of polars": (
        "polars",
        "import polars as pl\npicked = pl.DataFrame({'id': range(1000)}).sample(5)\n"
        "ids = picked['id'].to_list(); total = pl.col('id').sum()",
        "[picked['id'].to_list() == ids, picked.select(total).item() == sum(ids)]",
        [True, True],
    ),
    "a fitted model": (
        "sklearn",
        "from sklearn.linear_model import LinearRegression\n"
        "model = LinearRegression().fit([[0], [1]], [1, 3])",
        "round(float(model.predict([[2]])[0]))",
        5,
    ),
    "a pydantic model": (
        "pydantic",
        "from pydantic import BaseModel, field_validator\nclass U(BaseModel):\n n: int = 0\n"
        " @field_validator('n')\n def twice(cls, n): return 2 * n\nu = U(n='2')",
        "[u.model_dump(), U(n=4).n, u == U(n=2), U.model_json_schema()['title']]",
        [{"n": 4}, 8, True, "U"],
    ),
    "a figure": (
        "matplotlib",
        "import matplotlib.pyplot as plt\nfig, ax = plt.subplots(); line, = ax.plot([1, 2])",
        "ax.set_title('t'); fig.canvas.draw()\n"
        "[ax.figure is fig, line in ax.lines, plt.figure(fig) is plt.gcf()]",
        [True, True, True],
    ),
}
LOST = {
    "a generator, and what holds it": (
        "g = (n for n in [1]); holder = {'g': [g]}; shared = holder['list'] = [1]",
        ["g", "holder"],
    ),
    "a coroutine": ("async def f(): pass\nc = f()", ["c"]),
    "an open file": ("out = open('a', 'w'); write = out.write", ["out", "write"]),
    "a connection": (
        "import sqlite3\nclass Repo:\n db = sqlite3.connect(':memory:')\nrepo = Repo()",
        ["Repo", "repo"],
    ),
    "a closure over a connection": (
        "import sqlite3\nf = (lambda db: lambda: db)(sqlite3.connect(':memory:'))",
        ["f"],
    ),
    "a lock that is held": ("import threading\nlock = threading.Lock(); lock.acquire()", ["lock"]),
    "a view of memory": ("data = bytearray(2); view = memoryview(data)", ["view"]),
    "a finalizer": (
        "import weakref\nclass A: pass\na = A(); f = weakref.finalize(a, print)",
        ["f"],
    ),
}
HOSTILE = "import array\nclass Bad(array.array):\n def __reduce_ex__(self, protocol):\n  {}\n"


def fail():
    raise KeyError("k")


FUNCTIONS = {"echo": lambda value: value, "fail": fail}


async def value_of(box, code):
    result = await box.run(code)
    assert result.error is None, result.error
    return result.value


async def kill(box):
    result = await box.run(SPIN["python"], timeout=0.05)
    assert result.error.kind == "timeout" and result.replaced
    return result


async def check_exact(make, use, expected, **options):
    async with Sandbox("python", functions=FUNCTIONS, **options) as live:
        await value_of(live, make)
        state = await live.dump()
        assert await value_of(live, use) == expected
    async with Sandbox("python", functions=FUNCTIONS, state=state, **options) as copy:
        # What has been restored is saved again, and restored a second time.
        assert (await copy.run("0")).lost == (await kill(copy)).lost == []
        result = await copy.run(use)
        assert (result.error, result.lost, result.value) == (None, [], expected)


@pytest.mark.parametrize(("make", "use", "expected"), EXACT.values(), ids=EXACT)
async def test_a_value_comes_back_exactly(make, use, expected):
    await check_exact(make, use, expected)


@pytest.mark.parametrize(
    ("package", "make", "use", "expected"), WITH_PACKAGES.values(), ids=WITH_PACKAGES
)
async def test_a_packages_object_comes_back_exactly(package, make, use, expected):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    await check_exact(make, use, expected, allow_imports=[package])


@pytest.mark.parametrize(("make", "lost"), LOST.values(), ids=LOST)
async def test_what_cannot_come_back_is_named_and_the_rest_is_kept(make, lost):
    async with Sandbox("python", files={}) as box:
        await value_of(box, f"before = [1]\n{make}\nafter = before")
        assert (await kill(box)).lost == lost
        found = await value_of(box, f"[after is before, [n for n in {lost} if n in globals()]]")
        assert found == [True, []]


async def test_a_closed_file_is_not_a_loss():
    async with Sandbox("python", files={}) as box:
        shown = await value_of(box, "with open('a', 'w') as f: f.write('x')\nrepr(f)")
        assert (await kill(box)).lost == []
        assert await value_of(box, "[repr(f), f.closed]") == [shown, True]


async def test_the_current_folder_is_kept():
    async with Sandbox("python", files={}) as box:
        await value_of(box, "import os\nos.mkdir('out'); os.chdir('out')")
        await kill(box)
        assert (await box.run("open('a', 'w').write('x')")).files == {"out/a": b"x"}


async def test_what_holds_a_function_that_is_no_longer_passed_is_lost():
    async with Sandbox("python", functions=FUNCTIONS) as box:
        make = "class A: pass\na = A(); a.tool = fail; shared = a.rows = [{'k': 1}]; b = A()\n"
        await value_of(box, make + "f = (lambda t: lambda: t)(fail); kept = [echo, {'k': 2}]")
        state = await box.dump()
    async with Sandbox("python", functions={"echo": abs}, state=state) as box:
        result = await box.run("[shared, kept[0](-1), kept[1], type(b) is A]")
    assert (result.lost, result.value) == (["a", "f"], [[{"k": 1}], 1, {"k": 2}, True])


async def test_an_object_that_fails_to_load_does_not_cost_the_others():
    async with Sandbox("python") as box:
        bad = (
            HOSTILE.format("return int, ('x',)") + "first = [Bad('b'), {'k': 1}]; second = first[1]"
        )
        await value_of(box, bad)
        await kill(box)
        result = await box.run("second")
    assert (result.lost, result.value) == (["first"], {"k": 1})


@pytest.mark.parametrize(
    "body",
    [
        "while True: pass",
        "return bytes, (b'x' * 2**40,)",
        "return list, (), None, iter(lambda: 'x' * 100_000, 0)",
        "pay(); return int, ()",
        "parallel_map(lambda _: pay(), [1, 2]); return int, ()",
        "return pay, ()",
    ],
)
async def test_a_hostile_reduce_is_bounded_and_calls_no_tool(body):
    paid = []
    limits = Limits(memory=64 * 2**20)
    async with Sandbox("python", functions={"pay": lambda: paid.append(1)}, limits=limits) as box:
        await value_of(box, HOSTILE.format(body) + "bad = Bad('b'); good = 1")
        lost = (await kill(box)).lost
        result = await box.run("good")
    assert (lost + result.lost, result.value, paid) == (["bad"], 1, [])


async def test_a_dump_has_nothing_that_was_deleted():
    async with Sandbox("python", functions={"token": lambda: "from-a-tool"}) as box:
        code = "key = token(); word = 'in-the-code'; f = lambda: 1\ndef g(): return 'in-a-function'"
        await box.run(code, inputs={"given": "an-input"})
        await value_of(box, "del key, word, g, given")
        state = await box.dump()
    assert not [s for s in (b"from-a-tool", b"in-the-code", b"in-a-f", b"an-input") if s in state]
    async with Sandbox("python", state=state) as box:
        assert await value_of(box, "f()") == 1


async def test_functions_come_back_from_their_source_under_another_python():
    make = (
        "a, b = (lambda n: n + 1), (lambda n: n * 10)\n"
        "if True:\n  @staticmethod\n  def make(k):\n    return lambda: k\nc = make(3)\n"
        "class A:\n  def f(self): return super().__eq__(self)\n"
        "import collections\nN = collections.namedtuple('N', 'x y', defaults=[2]); n = N(1)\n"
        "from dataclasses import *\nfrom typing import ClassVar\n"
        "@dataclass(frozen=True, order=True)\nclass P:\n  x: int\n  unit: ClassVar = 'm'\n"
        "@dataclass(frozen=True, slots=True)\nclass Q(P):\n  scale: InitVar[int] = 1\n"
        "  seen: list = field(default_factory=list, repr=False, hash=False)\n"
        "  def __post_init__(self, scale): self.seen.append(scale)\n"
        "ps = {P(1), Q(2)}\n"
        "import contextlib\nmanager = contextlib.contextmanager(lambda: (yield))"
    )
    async with Sessions("python") as sessions:
        session = sessions.new()
        await session.run(make, Recorder())
        await session.wait_for_snapshot()

        def from_another(data):
            return data.replace(importlib.util.MAGIC_NUMBER, b"\0\0\r\n")

        old = session.variables
        parts = {key: from_another(part) for key, part in old.parts.items()}
        new = sessions.new(variables=old._replace(snapshot=from_another(old.snapshot), parts=parts))
        result = await new.run("[a(1), b(1), c(), make(4)(), A().f()]", Recorder())
        # The standard library made the context manager's wrapper, and its source is not saved.
        assert (result.value, result.lost) == ([2, 10, 3, 4, True], ["manager"])
        use = "[repr(n._replace(x=0)), N(5), repr(Q(3, 4)), Q(3, 4).seen, P(1) < P(2), Q(2) in ps]"
        generated = await new.run(use, Recorder())
        assert generated.value == ["N(x=0, y=2)", [5, 2], "Q(x=3)", [4], True, True]
        assert "FrozenInstanceError" in (await new.run("P(1).z = 2", Recorder())).error.message
