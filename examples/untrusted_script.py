"""Run somebody else's script, with one function of yours and nothing more."""

from sandbox import Limits, Sandbox

PRICES = {"bolt": 3, "nut": 2}


def price(item: str) -> int:
    return PRICES[item]


with Sandbox("python", functions={"price": price}, limits=Limits(timeout=1)) as box:
    print(box.run_sync("sum(price(item) for item in cart)", inputs={"cart": ["bolt", "nut"]}).value)
    print(box.run_sync("open('notes.txt').read()").error)
    print(box.run_sync("while True: pass").error)
    print(box.run_sync("cart").value)
