"""Measures what the check before a run adds to a snippet of 30 lines."""

from functools import partial

from sandbox.embedding import CallCheck, HostFunction, Interface, Session
from tests.benchmarks.harness import Sample, benchmark, race, report, same, timed

# Each has 10 lines and 3 calls, and is repeated three times.
PARTS = {
    "lua": """orders = Orders.find("open", 2)
total, late = 0, {}
for _, order in ipairs(orders) do
  total = total + order.cents
  if order.days > 30 then
    late[#late + 1] = order.id
    pay{to = order.customer, cents = order.cents // 10}
  end
end
pay("bank", total, "late: " .. #late)
""",
    "python": """orders = Orders.find("open", 2)
total = 0
late = []
for order in orders:
    total += order["cents"]
    if order["days"] > 30:
        late.append(order["id"])
        pay(to=order["customer"], cents=order["cents"] // 10)
note = f"late: {len(late)}"
pay("bank", total, note)
""",
}


async def find(status: str, limit: int):
    return [{"id": 1, "customer": "a", "cents": 100, "days": 40}]


async def pay(to: str, cents: int, note: str = ""):
    return True


class Handler:
    functions = {"Orders.find": HostFunction("Orders.find", find), "pay": HostFunction("pay", pay)}
    interface = Interface(dict.fromkeys(functions), {"Orders": None})

    def __init__(self, language):
        self.language = language

    async def call(self, call):
        return await self.functions[call.name].call(call.args, call.kwargs, self.language)

    def mistakes_in(self, call):
        return self.functions[call.name].mistakes_in(call, self.language)

    async def on_answered(self, number):
        pass


async def run(session, code, handler, check):
    same((await session.run(code, handler, check=check)).error, None)


@benchmark
async def check():
    for language, part in PARTS.items():
        session, handler = Session(language), Handler(language)
        checks = {"unchecked": None, "checked": CallCheck(handler.mistakes_in)}
        wrong = await session.run(part * 3 + "pay()", handler, check=checks["checked"])
        same(wrong.error.kind, "mistake")
        work = partial(run, session, part * 3, handler)
        samples = await race({n: timed(partial(work, c)) for n, c in checks.items()}, rounds=500)
        pairs = zip(samples["checked"].values, samples["unchecked"].values, strict=True)
        samples["added"] = Sample([checked - unchecked for checked, unchecked in pairs])
        report(f"A snippet of 30 lines and 9 calls in {language}", samples, at_most={"added": 1})
        await session.close()
