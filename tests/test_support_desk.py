"""examples/support_desk, as its customers use it in a browser."""

import socket
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests import preloaded, servers
from tests.browser import expect
from tests.processes import until

EXAMPLE = Path(__file__).parent.parent / "examples" / "support_desk"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
RAW_COMMAND = """command => new Promise(resolve => {
    const socket = new WebSocket(`ws://${location.host}/chat`), states = [];
    socket.onopen = () => socket.send(JSON.stringify(command));
    socket.onmessage = ({data}) => states.push(JSON.parse(data)) == 2 && resolve(states[1]);
    socket.onclose = () => resolve("refused");
})"""


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, servers.free_port()
        self.url = f"http://127.0.0.1:{self.port}/"

    async def start(self):
        command = [sys.executable, EXAMPLE, "--port", str(self.port), "--data", self.folder]
        with (self.folder / "log").open("a") as log:
            self.process = preloaded.Popen(command, env=servers.clean_environment(), stderr=log)
        await until(self._is_listening)

    def _is_listening(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    def rows(self, database, query):
        with closing(sqlite3.connect(self.folder / database)) as connection:
            return connection.execute(query).fetchall()

    def refunds(self):
        return self.rows("shop.db", "SELECT customer, item FROM orders WHERE refund IS NOT NULL")


@pytest.fixture
async def server(browser, tmp_path):
    try:
        await (server := Server(tmp_path)).start()
        yield server
    finally:
        server.kill()
    assert "Traceback" not in (tmp_path / "log").read_text()


async def visit(context, server):
    page = await context.new_page()
    await page.goto(server.url)
    await expect(page.get_by_role("status")).to_contain_text("Customer")
    return page


async def say(page, text):
    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await button(page, "Send").click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def last_line(page):
    return page.locator("#lines p").last


async def test_words_stream_in_a_tree_grows_and_stop_ends_the_turn(browser, server):
    page = await visit(browser, server)
    await say(page, "Read me the terms.")
    await expect(last_line(page)).to_contain_text("Clause 2:")
    await expect(page.locator("#tree .running")).to_have_count(2)
    await button(page, "Stop").click()
    await expect(last_line(page)).to_have_text("Stopped.")
    await expect(page.locator("#lines")).not_to_contain_text("Clause 60")
    assert server.rows("agents.db", "SELECT DISTINCT status FROM orchestrator_nodes") == [
        ("cancelled",)
    ]

    await say(page, "Where are my orders?")
    answer = "Your desk lamp is delivered. Your kettle is on its way."
    await expect(last_line(page)).to_have_text(answer)
    await expect(page.locator("#tree li li li > b")).to_contain_text(
        ["my_orders", *["Tracker"] * 2]
    )
    await expect(button(page, "Send")).to_be_enabled()
    lines = await page.locator("#lines p").all_inner_texts()
    await page.reload()
    await expect(page.locator("#lines p")).to_have_text(lines)


async def test_a_refund_waits_for_its_button_through_a_restart(browser, server):
    page = await visit(browser, server)
    await say(page, "I want a refund.")
    await expect(page.locator(".request")).to_contain_text("Refund $40 for order 1?")
    server.kill()
    await expect(page.get_by_role("status")).to_have_text("Reconnecting")
    await server.start()
    assert server.refunds() == []
    await button(page, "Approve").click()
    await expect(last_line(page)).to_have_text("Refunded $40. It was for: Desk lamp")

    await say(page, "Refund the other one too.")
    await button(page, "Deny").click()
    await expect(last_line(page)).to_have_text("The refund was not approved.")
    assert server.refunds() == [(1, "Desk lamp")]


async def test_a_turn_that_a_crash_cut_short_goes_on(browser, server):
    page = await visit(browser, server)
    await say(page, "Read me the terms.")
    await expect(last_line(page)).to_contain_text("Clause 1:")
    server.kill()
    await expect(page.get_by_role("status")).to_have_text("Reconnecting")
    await server.start()
    await expect(button(page, "Stop")).to_be_enabled()
    await expect(last_line(page)).to_contain_text("Clause 2:")


async def test_markup_stays_text_and_a_customer_reaches_only_their_own_chat(browser, server):
    first = await visit(context := await browser.new_context(), server)
    await say(first, MARKUP)
    await expect(last_line(first)).to_contain_text(f"You wrote: {MARKUP}")
    assert await first.locator("#lines img, #lines b").count() == 0
    await say(first, "I want a refund.")
    await expect(button(first, "Approve")).to_be_enabled()
    state = await first.evaluate(RAW_COMMAND, {})
    await expect(first.get_by_role("status")).to_have_text("This chat is open in another tab")
    [request] = state["pending"]

    second = await visit(browser, server)
    await expect(second.get_by_role("status")).to_have_text("Customer 2")
    forged = {"type": "approve", "id": request["id"], "chat": request["conversation"]}
    state = await second.evaluate(RAW_COMMAND, forged)
    assert (state["lines"], state["pending"], server.refunds()) == ([], [], [])
    cookie = {"name": "customer", "value": request["conversation"], "url": server.url}
    await second.context.add_cookies([cookie])
    assert await second.evaluate(RAW_COMMAND, forged) == "refused"

    again = await visit(context, server)
    await expect(button(again, "Approve")).to_be_enabled()
    assert await again.title() == "Support desk"
