"""Random sequences of snippets give the same results whatever happens to the guest between them.

One session is left alone. The other is parked, killed, evicted, dumped and copied, also in the
middle of a snippet. What it names as lost is deleted from the first, and no other difference may
be left.
"""

import importlib.util
import random
import re
from dataclasses import replace

import pytest

from sandbox._host.state.dumps import unpack_state
from sandbox.embedding import Suspended
from tests.recording import Recorder, Sessions

SEEDS, STEPS = 6, 50

# `A` and `B` stand for digits, which choose among the variables of a kind. `N` is any number.
PYTHON = """
lA = [N, 'x', N / 7, (N, [N])]
lA.append(lB[-1]); lB.insert(0, N)
lA = lB
dA = {'l': lB, N: dB, 'self': None}; dA['self'] = dA
dA['l'].append(N)
sA = set(range(N * 3)) - set(range(0, N * 3, 2)) | {'a', 'b', str(N)}
sA.add(N); sA.discard(N - 1); print(sA.pop())
rowsA = [{'id': i, 'tags': lB} for i in range(N * 60)]; lA = [rowsA[-1]]
rowsA[-1]['id'] += 1
upA, getA = counter(N)
fA = lambda x, k=N, up=upB: x * k + up()
fA = functools.lru_cache(3)(fB)
print(fA(N % 4), getB())
oA = Account(N, lB); oA.partner = oB
oA.deposit(N); Account.fee += 1
class Account(Account):\\n def deposit(self, n): super().deposit(2 * n)
itA = iter(lB)
print(next(itA, None) is None)
ddA = collections.defaultdict(lambda v=N: [v]); ddA[N].append(N)
print(ddA[N], len(ddA))
print(random.random(), random.sample(range(99), 3), decimal.Decimal(N) / 7)
decimal.getcontext().prec = N + 1
with open('fA.txt', 'a') as file: file.write('N,')
print(open('fA.txt').read())
genA = (i * N for i in itertools.count())
print(next(genA))
dbA = sqlite3.connect('a.db'); dbA.execute('create table if not exists t(v)')
dbA.execute('insert into t values (N)'); dbA.commit(); print(*dbA.execute('select * from t'))
note(N); print(seen, next_id(), tax.on(N))
tax.SHARE += 1
del lA
arrA = np.arange(12.).reshape(3, 4) * N
arrA = arrB[::-1, 1:]
arrA += np.random.randint(9)
dfA = pd.DataFrame({'k': list('abab'), 'v': range(N, N + 4)}); dfA.attrs['n'] = N
dfA = dfB[['k', 'v']][1:]
dfA.iloc[0, 1] = N; print(dfB.groupby('k').v.sum().to_dict(), dfA.attrs)
"""
LUA = """
lA = {N, 'x', N / 7, {N}}
table.insert(lA, lB[#lB]); table.insert(lB, 1, N)
lA = lB
dA = {l = lB, [N] = dB}; dA.self = dA
table.insert(dA.l, N)
rowsA = {}; for i = 1, N * 60 do rowsA[i] = {id = i, tags = lB} end; lA = {rowsA[#rowsA]}
rowsA[#rowsA].id = N
upA, getA = counter(N)
do local up, k = upB, N; function fA(x) return x * k + up() end end
print(fA(N % 4), getB())
oA = Account.new(N, lB); oA.partner = oB
oA:deposit(N); Account.fee = Account.fee + 1
oA = setmetatable({balance = N}, {__index = oB})
jA = json.decode('{"gone": null, "empty": {}, "list": [1, null, N]}')
jA.n = N; print(json.encode(jA))
function string.padA(text) return text .. ('.'):rep(N % 5) end
print(('a'):padA())
print(math.random(), math.random(1000))
do local f = io.open('fA.txt', 'a'); f:write('N,'); f:close() end
print(io.open('fA.txt'):read('a'))
genA = coroutine.wrap(function() for i = 1, 99 do coroutine.yield(i * N) end end)
print(genA())
note(N); print(seen, next_id(), tax.on(N))
tax.SHARE = tax.SHARE + 1
lA = nil
"""
START = {
    "python": """
import collections, decimal, functools, itertools, random, sqlite3, tax
random.seed(1)
def counter(n):
    def up():
        nonlocal n
        n += 1
        return n
    return up, lambda: n
class Account:
    fee = 0
    def __init__(self, balance, notes): self.balance, self.notes = balance, notes
    def deposit(self, n): self.balance += n - self.fee
    def __repr__(self): return f'{type(self).__name__}({self.balance}, {len(self.notes)})'
l0, l1, f0, f1, s0, s1 = [0], [1], abs, abs, {0}, {1}
d0 = d1 = {'l': l0}; o0 = o1 = Account(0, l1); it0 = it1 = iter(l0); rows0 = rows1 = [{'id': 0}]
dd0 = dd1 = collections.defaultdict(list)
(up0, get0), (up1, get1) = counter(0), counter(1)
def show_all():
    names = sorted(n for n in globals() if n[-1].isdigit() and n[:-1] in 'l d s o arr df'.split())
    for name in names: print(name, repr(globals()[name])[:300])
""",
    "lua": """
tax = require('tax'); math.randomseed(1)
function counter(n) return function() n = n + 1; return n end, function() return n end end
Account = {fee = 0}; Account.__index = Account
function Account.new(n, notes) return setmetatable({balance = n, notes = notes}, Account) end
function Account:deposit(n) self.balance = self.balance + n - self.fee end
l0, l1, f0, f1, j0, j1, rows0 = {0}, {1}, math.abs, math.abs, {}, {}, {{}}
d0 = {l = l0}; o0 = Account.new(0, l1); d1, o1, rows1 = d0, o0, rows0
up0, get0 = counter(0); up1, get1 = counter(1)
local function text(value, depth)
  if type(value) ~= 'table' or depth == 0 then return type(value) == 'table' and '{}' or value end
  local parts = {#value}
  for key, item in pairs(value) do parts[#parts + 1] = key .. '=' .. text(item, depth - 1) end
  return '{' .. table.concat(parts, ',') .. '}'
end
function show_all()
  for _, name in ipairs{'l0', 'l1', 'd0', 'd1', 'o0', 'o1'} do print(name, text(_G[name], 2)) end
end
""",
}
HELPERS = {
    "python": {
        "setup": "seen = []\ndef note(n): seen.append(n)\n"
        "next_id = (lambda ids: lambda: ids.append(0) or len(ids))([])",
        "modules": {"tax": "SHARE = 4\ndef on(n): return n * SHARE"},
    },
    "lua": {
        "setup": "seen = {}; function note(n) seen[#seen + 1] = n end\n"
        "local n = 0; function next_id() n = n + 1; return n end",
        "modules": {
            "tax": "local t = {SHARE = 4} function t.on(n) return n * t.SHARE end return t"
        },
    },
}
KILLED = {"python": "l0 = l1 = None\n'x' * 10**10", "lua": "l0, l1 = nil\nx = ('x'):rep(2e9)"}
HAS_PACKAGES = all(map(importlib.util.find_spec, ["pandas", "pyarrow"]))


def snippet(chance, language):
    templates = (PYTHON if language == "python" else LUA).strip().split("\n")
    digits = {"A": chance.randrange(2), "B": chance.randrange(2), "N": chance.randrange(1, 20)}
    template = chance.choice(templates).replace("\\n", "\n")
    return re.sub(r"(?<=[a-z])[AB]\b|\bN\b", lambda found: str(digits[found[0]]), template)


def seen_in(result):
    # The advice after an error's first sentence depends on what the guest has seen before.
    error = result.error and (result.error.line, result.error.message.split(". ")[0].rstrip("."))
    return result.value, result.output, error, result.files


class Disturbed:
    def __init__(self, sessions, chance, options):
        self.session = sessions.new(files={}, **options)
        self._sessions, self._chance, self._options = sessions, chance, options

    async def disturb(self):
        """Do something to the guest, and return the names that are lost."""
        old, language = self.session, self._sessions.language
        lost = []
        match self._chance.choice(["nothing", "idle", "kill", "evict", "dump", "copy"]):
            case "idle":
                await old.park()
            case "kill" if not old.unfinished_code:
                lost = (await old.run(KILLED[language], Recorder())).lost
            case "evict":
                await old.park()
                await old.evict()
            case "dump":
                state = unpack_state(language, await old.dump())
                self.session = self._sessions.new(**state._asdict(), **self._options)
            case "copy":
                await old.wait_for_snapshot()
                self.session = self._sessions.copy(old, **self._options)
        if self.session is not old:
            await old.close()
        return sorted({*lost, *self.session.lost_after_restore})

    async def run_with_a_suspension(self, code):
        try:
            return await self.session.run(code, Recorder())
        except Suspended as suspended:
            await self.disturb()
            result = await self.session.continue_run(Recorder())
            return replace(result, output=suspended.output + result.output)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_nothing_differs_but_what_is_named_as_lost(language, seed):
    chance, options, start = random.Random(seed), dict(HELPERS[language]), START[language]
    if language == "python" and HAS_PACKAGES and seed % 2:
        options["dataframes"] = True
        start += "import numpy as np, pandas as pd; np.random.seed(1)\narr0 = arr1 = np.eye(9)\n"
        start += "df0 = df1 = pd.DataFrame({'k': list('abc') * 3, 'v': range(9)})"
    delete = "{} = nil" if language == "lua" else "_ = globals().pop('{}', None) and None"
    async with Sessions(language) as sessions:
        calm, other = sessions.new(files={}, **options), Disturbed(sessions, chance, options)

        async def delete_from_the_calm_one(lost):
            assert all(re.fullmatch(r"(gen|db)\d", name) for name in lost)
            for name in lost:
                await calm.run(delete.format(name), Recorder())

        for session in (calm, other.session):
            assert (await session.run(start, Recorder())).error is None
        succeeded = 0
        for _ in range(STEPS):
            await delete_from_the_calm_one(await other.disturb())
            steps = [snippet(chance, language) for _ in range(2)]
            # A suspended snippet that needs a lost variable stops, which another test shows.
            is_suspended = chance.random() < 0.3 and not re.search(r"gen|db", "".join(steps))
            code = "\n".join([steps[0], "ask(0)" * is_suspended, steps[1], "show_all()"])
            expected = await calm.run(code, Recorder(ask=abs))
            result = await other.run_with_a_suspension(code)
            assert seen_in(result) == seen_in(expected), code
            await delete_from_the_calm_one(result.lost if is_suspended else [])
            succeeded += expected.error is None
    assert succeeded >= STEPS // 4
