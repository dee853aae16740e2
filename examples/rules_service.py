"""A service that prices orders by its customers' own scripts. One of the customers is hostile."""

from dataclasses import dataclass

import anyio

from sandbox import Limits, Result, Sandbox

LIMITS = Limits(cpu=0.2, timeout=5, memory=64 * 1024**2)
MONEY = "def percent_off(amount, percent): return round(amount * (1 - percent / 100), 2)"
ORDERS = [{"id": 1, "total": 100}, {"id": 2, "total": 40}, {"id": 3, "total": 100}]
UPLOADS = [
    (
        "acme",
        """
from money import percent_off
def price(order):
    return percent_off(order["total"], 10) if order["total"] > 50 else order["total"]
""",
    ),
    (
        "globex",
        """
def price(order):
    print("pricing order", order["id"])
    return order["total"] - voucher(order["id"])
""",
    ),
    ("mallory", "\nimport socket"),
    (
        "mallory",
        """
def price(order):
    while order["id"] == 1:
        pass
    return "x" * 10**9 if order["id"] == 2 else open("notes.txt").read()
""",
    ),
]


def voucher(order_id: int) -> int:
    return 5


@dataclass
class Meter:
    cpu_time: float = 0
    peak_memory: int = 0

    def add(self, result: Result) -> None:
        self.cpu_time += result.cpu_time
        self.peak_memory = max(self.peak_memory, result.peak_memory)


async def accept_uploads() -> dict[str, str]:
    scripts = {}
    async with Sandbox("python", modules={"money": MONEY}) as box:
        for customer, script in UPLOADS:
            if errors := await box.check(script):
                print(f"{customer}'s script is rejected: {errors[0]}")
            else:
                scripts[customer] = script
    return scripts


async def serve(customer: str, script: str) -> None:
    async def log(text: str) -> None:
        print(f"[{customer}] {text}", end="")

    meter, prices = Meter(), []
    # As a module, the script comes back after a kill, and loading it counts towards the bill.
    modules = {"money": MONEY, "rules": script}
    async with Sandbox(
        "python", functions={"voucher": voucher}, limits=LIMITS, modules=modules, on_output=log
    ) as box:
        for order in ORDERS:
            result = await box.call("rules.price", order)
            meter.add(result)
            prices.append(result.error.kind if result.error else result.value)
    print(f"{customer}: {prices}")
    megabytes = meter.peak_memory / 1024**2
    print(f"{customer} used {meter.cpu_time * 1000:.0f} ms of CPU time, and {megabytes:.0f} MB")


async def main() -> None:
    scripts = await accept_uploads()
    async with anyio.create_task_group() as customers:
        for customer, script in scripts.items():
            customers.start_soon(serve, customer, script)


anyio.run(main)
