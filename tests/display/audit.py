"""Scripted runs to display. `python -m tests.display.audit` renews the README's picture."""

import io
import struct
import zlib
from pathlib import Path

import orchestrator
from orchestrator import Budget, Context
from orchestrator.testing import code
from tests.agents import agent
from tests.images import SIGNATURES

PRICES = Budget(rates={"input": 3, "output": 15})
BROKEN = (17, 58, 93)
CHECK = """total = 0
for day in range({days}):
    total += sales({store}, day)
finish(total)"""
FAN_OUT = """local calls = {{}}
for n = {first}, {last} do calls[#calls + 1] = {{{name}, "{word} " .. n}} end
finish(#AgentTool.gather(calls))"""


async def sales(store: int, day: int):
    if store in BROKEN and day == 41:
        raise ConnectionError(f"the till of store {store} did not answer")
    return store + day


def audit(days=60):
    """Run 100 checkers under 10 leads. Three checkers fail, late in their 60 calls."""

    def check(request):
        return code(CHECK.format(store=request.last.split()[-1], days=days))

    def lead(request):
        first = 10 * int(request.last.split()[-1])
        return code(FAN_OUT.format(first=first, last=first + 9, name="Checker", word="store"))

    Checker = agent(
        "Checker", check, tools=[sales], tokens=(400, 50), language="python", max_retries=0
    )
    Lead = agent("Lead", lead, agents=[Checker], tokens=(700, 90), sandbox_timeout=300)
    script = FAN_OUT.format(first=0, last=9, name="Lead", word="region")
    Auditor = agent("Auditor", code(script), agents=[Lead], tokens=(900, 80), sandbox_timeout=300)
    return orchestrator.run(Auditor, "Check the tills of every store.", budget=PRICES)


def chart():
    """Give a PNG of 120 by 40 pixels that a browser can decode."""
    header = struct.pack(">IIBBBBB", 120, 40, 8, 2, 0, 0, 0)
    pixels = zlib.compress((b"\0" + b"\0\x80\x80" * 120) * 40)
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    return SIGNATURES["image/png"] + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def totals(region: str):
    if region == "west":
        raise ConnectionError("the west office did not answer")
    return [120, 45]


def exchange_rate(context: Context):
    context.add_usage(cost=0.05)
    return 1.1


MANAGE = """local calls = {}
for i, region in ipairs(regions()) do calls[i] = {Analyst, region} end
local sum = 0
for _, r in ipairs(AgentTool.gather(calls)) do sum = sum + (tonumber(r.value) or 0) end
finish(sum)"""


def regions():
    return ["north", "south", "east", "centre", "coast", "islands", "hills", "lakes", "west"]


def quarter(extras=""):
    """Run nine analysts, of which the last meets a failure and reports it."""

    def analyse(request):
        return code(f"rows = totals({request.last!r})\nfinish(sum(rows))")

    Analyst = agent(
        "Analyst", analyse, "No figures.", tools=[totals], tokens=(400, 50), language="python"
    )
    tools = [regions, chart, exchange_rate]
    Manager = agent(
        "Manager", code(extras + MANAGE), agents=[Analyst], tools=tools, tokens=(900, 80)
    )
    return orchestrator.run(Manager, "What did we sell this quarter?", budget=PRICES)


def renew_the_picture():
    import shutil

    from PIL import Image
    from playwright.sync_api import sync_playwright

    from tests.browser import _FLAGS

    quarter()  # so that the picture does not time the first imports
    root = Path(__file__).parents[2]
    html = quarter()._repr_html_().replace(f"{root}/", "")  # the checkout's place does not matter
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        page = browser.new_page(viewport={"width": 1000, "height": 100})
        page.set_content(f'<!doctype html><body style="margin:12px">{html}')
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    picture = picture.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE)
    picture.save(root / "docs" / "trace.png", optimize=True)


if __name__ == "__main__":
    renew_the_picture()
