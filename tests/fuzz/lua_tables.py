"""The sandbox's `next`, `pairs` and `table.sort`, against those of plain Lua, order aside."""

from hypothesis import strategies as st
from lupa.lua54 import LuaRuntime

from sandbox import Sandbox
from tests.fuzz.properties import for_all

TRAVERSALS = """
local t, log, objects, names = {}, {}, {}, {}
for i = 1, 200 do objects[i] = {} names[objects[i]] = "object " .. i end
local KEYS = {
  index = function(i) return i end, sparse = function(i) return 7 * i - 20 end,
  text = function(i) return "key" .. i end, long = function(i) return ("k"):rep(120) .. i end,
  float = function(i) return i + 0.5 end, boolean = function(i) return i % 2 == 0 end,
  object = function(i) return objects[i] end,
}
local function probe(key)
  local ok, problem = pcall(next, t, key)
  log[#log + 1] = ok and "accepted" or problem
end
local function count()
  local size = 0
  for _ in pairs(t) do size = size + 1 end
  return size
end
local ACTIONS = {
  keep = function() end,
  clear = function(key) t[key] = nil end,
  assign = function(key, value) t[key] = value + 1 end,
  peek = function(key) t[key] = nil next(t) end,
  nest = function(key) t[key] = nil count() end,
  collect = function(key, value) t[key] = nil if value % 16 == 0 then collectgarbage() end end,
}
local function add(kind, first, size)
  for i = first, first + size - 1 do t[KEYS[kind](i)] = i end
end
local function begin() next(t) end
local function traverse(way, ...)
  local actions, seen, last = {...}, {}, nil
  for key, value in way == "pairs" and pairs(t) or next, t do
    seen[#seen + 1], last = (names[key] or tostring(key)) .. "=" .. value, key
    ACTIONS[actions[value % #actions + 1]](key, value)
  end
  table.sort(seen)
  log[#log + 1] = table.concat(seen, " ") .. " leaves " .. count()
  if last ~= nil then probe(last) end
end
-- Plain Lua would accept a new table that happened to get the address of a collected key.
local ABSENT = {}
local function probe_absent()
  for _, key in ipairs {"key", "m", 0.25, 1.0, -1000, 1 << 40, 0/0, ABSENT} do probe(key) end
end
"""
KINDS = ["index", "sparse", "text", "long", "float", "boolean", "object"]
ACTIONS = ["keep", "clear", "assign", "peek", "nest", "collect"]
SIZES = st.integers(0, 5) | st.integers(28, 36) | st.integers(0, 150)


def call(name, *arguments):
    return st.tuples(*arguments).map(lambda each: f"{name}({', '.join(map(repr, each))})")


ADD = call("add", st.sampled_from(KINDS), st.integers(1, 4), SIZES)
TRAVERSE = call("traverse", st.sampled_from(["pairs", "next"]), *[st.sampled_from(ACTIONS)] * 3)
STEPS = st.lists(ADD | TRAVERSE | call("begin") | call("probe_absent"), max_size=10)

SORTING = """
local log = {}
local function rank(item) return item // 3 end
local ORDERS = {
  rising = function(a, b) return a < b end, falling = function(a, b) return a > b end,
  ranked = function(a, b) return rank(a) < rank(b) end, never = function() return false end,
  always = function() return true end, or_equal = function(a, b) return a <= b end,
}
local ODD = {text = "x", table = {}, boolean = true, float = 2.0}
local function sort(order, size, step, modulus, odd, through_proxy)
  local items = {}
  for i = 1, size do items[i] = i * step % modulus end
  if odd ~= "none" and size > 2 then items[step % (size - 1) + 1] = ODD[odd] end
  local proxy = {__index = items, __newindex = items, __len = function() return size end}
  local ok, problem = pcall(function()
    table.sort(through_proxy == 1 and setmetatable({}, proxy) or items, ORDERS[order])
  end)
  if not ok then
    -- Which two items meet first depends on the algorithm, and only a long list has another one.
    log[#log + 1] = size > 128 and odd ~= "none" and "failed" or problem:gsub("^.-:%d+: ", "")
    return
  end
  local ranks, texts = {}, {}
  for i = 1, size do
    local item = items[i]
    texts[i] = type(item) == "table" and "table" or tostring(item)
    local has_rank = order ~= "never" and type(item) == "number"
    ranks[i] = has_rank and ("%d"):format(order == "ranked" and rank(item) or item) or ""
  end
  table.sort(texts)
  log[#log + 1] = table.concat(ranks, " ") .. " of " .. table.concat(texts, " ")
end
"""
SORT = call(
    "sort",
    st.sampled_from(["default", "rising", "falling", "ranked", "never", "always", "or_equal"]),
    st.integers(0, 8) | st.integers(125, 132) | st.integers(0, 400),
    st.integers(1, 500),
    st.integers(1, 500),
    st.just("none") | st.sampled_from(["text", "table", "boolean", "float", "nil"]),
    st.integers(0, 1),
)


def compare(definitions, steps):
    code = "\n".join([definitions, *steps, "return table.concat(log, '\\n')"])
    with Sandbox("lua") as box:
        result = box.run_sync(code)
    assert result.error is None
    assert result.value.splitlines() == LuaRuntime().execute(code).splitlines()


@for_all(ADD, STEPS, TRAVERSE, examples=100)
def traversals_agree_with_plain_luas(first, steps, last):
    compare(TRAVERSALS, [first, *steps, last, "probe_absent()"])


@for_all(st.lists(SORT, min_size=4, max_size=8), examples=60)
def sorting_agrees_with_plain_luas(steps):
    compare(SORTING, steps)
