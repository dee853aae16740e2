"""examples/support_desk, as its customers use it in a browser."""

import shutil
import socket
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests import preloaded, servers
from tests.browser import expect
from tests.processes import until
from tests.provider import MESSAGES, Failure, Provider, in_order, run_code

EXAMPLE = Path(__file__).parent.parent / "examples" / "support_desk"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
CARD = "Refund $40 for order 1 (Desk lamp)?"
RECEIPT = "Paid back $40: Desk lamp"
BAD_KEY = Failure(401, body={"error": {"type": "authentication_error", "message": "invalid key"}})
# It sends a command and then "Hello", and gives the first state that comes after both.
RAW_COMMAND = """command => new Promise(resolve => {
    const socket = new WebSocket(`ws://${location.host}/chat`);
    const hello = {type: "message", text: "Hello"};
    socket.onopen = () => [command, hello].forEach(each => socket.send(JSON.stringify(each)));
    socket.onmessage = ({data}) => {
        const event = JSON.parse(data), isDone = event.lines?.some(line => line.text == "Hello");
        if (isDone || event.type == "problem") resolve(event);
    };
})"""
# After this, the page's connection drops as it sends its next command, or just before.
DROP = """arrives => {
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (data) {
        WebSocket.prototype.send = send;
        if (arrives) this.send(data);
        if (arrives) this.onclose = null;
        this.close();
    };
}"""


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, servers.free_port()
        self.url = f"http://127.0.0.1:{self.port}/"
        self.should_log_an_error = False

    async def start(self, provider=None, key="test"):
        data, environment = self.folder / "data", servers.clean_environment()
        command = [sys.executable, EXAMPLE, "--port", str(self.port), "--data", data]
        if provider:
            command += ["--model", provider.api.model]
            environment["ANTHROPIC_BASE_URL"] = provider.url
            environment |= {"ANTHROPIC_API_KEY": key} if key else {}
        with (self.folder / "log").open("a") as log:
            self.process = preloaded.Popen(command, env=environment, stderr=log)
        await until(self._is_listening)

    def _is_listening(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def stop_gently(self):
        self.process.terminate()
        await until(lambda: self.process.poll() is not None)

    def rows(self, database, query):
        with closing(sqlite3.connect(self.folder / "data" / database)) as connection:
            return connection.execute(query).fetchall()

    def refunds(self):
        return self.rows("shop.db", "SELECT customer, item FROM orders WHERE refund IS NOT NULL")


@pytest.fixture
async def unstarted(browser, tmp_path):
    yield (server := Server(tmp_path))
    server.kill()
    log = (tmp_path / "log").read_text()
    assert ("Traceback" in log) == server.should_log_an_error, log


@pytest.fixture
async def server(unstarted):
    await unstarted.start()
    return unstarted


@pytest.fixture
def anthropic():
    with closing(Provider(MESSAGES)) as provider:
        yield provider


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


async def with_a_refund_waiting(context, server):
    page = await visit(context, server)
    await say(page, "I want a refund.")
    await expect(page.locator(".request")).to_contain_text(CARD)
    return page


async def test_words_stream_in_a_tree_grows_and_stop_ends_the_turn(browser, server):
    page = await visit(browser, server)
    await say(page, "Read me the terms.")
    await expect(last_line(page)).to_contain_text("Clause 2:")
    await expect(page.locator("#tree .running")).to_have_count(2)
    await button(page, "Stop").click()
    await expect(last_line(page)).to_have_text("Stopped.")
    await expect(page.locator(".agent")).to_contain_text("Clause 2:")
    await expect(page.locator("#lines")).not_to_contain_text("Clause 30")
    await expect(page.locator("#tree .running")).to_have_count(0)
    assert server.rows("agents.db", "SELECT DISTINCT status FROM orchestrator_nodes") == [
        ("cancelled",)
    ]

    await say(page, "Where are my orders?")
    answer = "Your desk lamp is delivered. Your kettle is on its way."
    await expect(last_line(page)).to_have_text(answer)
    await expect(page.locator("#tree li li li > b")).to_contain_text(
        ["my_orders", *["Tracker"] * 2]
    )
    await expect(button(page, "Stop")).to_be_disabled()
    lines = await page.locator("#lines p").all_inner_texts()
    await page.reload()
    await expect(page.locator("#lines p")).to_have_text(lines)


async def test_a_refund_waits_for_its_button_through_a_restart(browser, server):
    page = await with_a_refund_waiting(browser, server)
    server.kill()
    await expect(page.get_by_role("status")).to_have_text("Reconnecting")
    await server.start()
    assert server.refunds() == []
    await button(page, "Approve").click()
    await expect(last_line(page)).to_have_text("Refunded $40. It was for: Desk lamp")

    await say(page, "Refund the other one too.")
    await button(page, "Deny").click()
    await expect(last_line(page)).to_have_text("Nothing was paid.")
    await expect(page.locator(".agent").last).to_have_text("The refund was not approved.")
    await expect(page.locator(".receipt")).to_have_text([RECEIPT])
    assert server.refunds() == [(1, "Desk lamp")]


async def test_a_refund_is_paid_once_when_two_tabs_approve_and_one_reloads(browser, server):
    first = await with_a_refund_waiting(context := await browser.new_context(), server)
    second = await visit(context, server)
    approve = await button(second, "Approve").element_handle()
    await button(first, "Approve").evaluate("button => { button.click(); button.click(); }")
    await approve.evaluate("button => button.click()")
    await second.reload()
    for page in first, second:
        await expect(last_line(page)).to_have_text("Refunded $40. It was for: Desk lamp")
        await expect(page.locator(".receipt, .note")).to_have_text([RECEIPT])
    assert server.refunds() == [(1, "Desk lamp")]


async def test_an_approval_is_carried_out_with_no_tab_left(browser, server):
    page = await with_a_refund_waiting(browser, server)
    await page.evaluate(DROP, True)
    await button(page, "Approve").click()
    await until(lambda: server.rows("shop.db", "SELECT 1 FROM lines WHERE text LIKE 'Refunded%'"))
    assert server.refunds() == [(1, "Desk lamp")]
    owners = "SELECT owner FROM orchestrator_conversations"
    await until(lambda: server.rows("agents.db", owners) == [(None,)])
    await page.reload()
    await expect(page.locator(".receipt, .note")).to_have_text([RECEIPT])


async def test_an_approval_that_the_connection_lost_is_sent_again(browser, server):
    page = await with_a_refund_waiting(browser, server)
    await page.evaluate(DROP, False)
    await button(page, "Approve").click()
    await expect(page.locator(".receipt")).to_have_text([RECEIPT])
    assert server.refunds() == [(1, "Desk lamp")]


async def test_a_question_leaves_a_refund_waiting_and_stop_leaves_its_receipt(browser, server):
    page = await with_a_refund_waiting(browser, server)
    await say(page, "Read me the terms.")
    await expect(page.locator(".request")).to_contain_text("The agent replies once you decide.")
    await button(page, "Approve").click()
    await expect(last_line(page)).to_contain_text("Clause 2:")
    await button(page, "Stop").click()
    await expect(page.locator(".receipt, .note")).to_have_text([RECEIPT, "Stopped."])
    assert server.refunds() == [(1, "Desk lamp")]


@pytest.mark.parametrize("amount", [40, 400])
async def test_the_chat_says_what_was_paid_when_the_model_then_fails(
    browser, unstarted, anthropic, amount
):
    anthropic.reply = in_order([run_code(f"refund(1, {amount})")], BAD_KEY)
    await unstarted.start(anthropic)
    page = await visit(browser, unstarted)
    await say(page, "I want a refund.")
    await button(page, "Approve").click()
    await expect(page.locator(".note").first).to_contain_text("401")
    await expect(page.locator(".note").first).to_contain_text("invalid key")
    await expect(button(page, "Stop")).to_be_disabled()
    lines = await page.locator("#lines p").all_inner_texts()
    said = (RECEIPT in lines, "Nothing was paid." in lines, unstarted.refunds())
    assert said == ((True, False, [(1, "Desk lamp")]) if amount == 40 else (False, True, []))


async def test_an_answer_continues_through_a_reload_and_a_message_follows_it(browser, server):
    page = await visit(browser, server)
    await say(page, "Read me the terms.")
    await expect(last_line(page)).to_contain_text("Clause 2:")
    await page.reload()
    await expect(last_line(page)).to_contain_text("Clause 1:")
    await say(page, "Thank you.")
    await expect(last_line(page)).to_contain_text("You wrote: Thank you.")
    await expect(button(page, "Stop")).to_be_disabled()
    terms, _ = await page.locator(".agent").all_inner_texts()
    assert terms.count("Clause") == 30
    assert server.rows("agents.db", "SELECT DISTINCT status FROM orchestrator_nodes") == [("ok",)]


@pytest.mark.parametrize("gently", [True, False])
async def test_an_answer_continues_in_both_tabs_after_a_restart(browser, server, gently):
    context = await browser.new_context()
    tabs = [await visit(context, server) for _ in range(2)]
    await say(tabs[0], "Read me the terms.")
    await expect(last_line(tabs[1])).to_contain_text("Clause 1:")
    await server.stop_gently() if gently else server.kill()
    for page in tabs:
        await expect(page.get_by_role("status")).to_have_text("Reconnecting")
    await server.start()
    for page in tabs:
        await expect(button(page, "Stop")).to_be_enabled()
        await expect(last_line(page)).to_contain_text("Clause 5:")
    await button(tabs[1], "Stop").click()
    for page in tabs:
        await expect(last_line(page)).to_have_text("Stopped.")
        await expect(page.locator("#lines p")).to_have_count(3)


async def test_the_answer_after_an_approval_continues_after_a_restart(browser, server):
    page = await with_a_refund_waiting(browser, server)
    await say(page, "Read me the terms.")
    await button(page, "Approve").click()
    await expect(last_line(page)).to_contain_text("Clause 1:")
    await server.stop_gently()
    await expect(page.get_by_role("status")).to_have_text("Reconnecting")
    await server.start()
    await expect(button(page, "Stop")).to_be_enabled()
    await expect(last_line(page)).to_contain_text("Clause 5:")
    await expect(page.locator(".receipt, .note")).to_have_text([RECEIPT])


async def test_a_link_from_another_site_leads_to_the_same_chat(browser, server):
    page = await with_a_refund_waiting(browser, server)
    await page.goto(f"data:text/html,<a href='{server.url}'>Help</a>")
    await page.get_by_role("link").click()
    await expect(page.get_by_role("status")).to_have_text("Customer 1")
    await expect(page.locator(".request")).to_contain_text(CARD)


async def test_a_small_phone_shows_everything_and_scrolling_up_stays_put(browser, server):
    phone = await browser.new_context(viewport={"width": 320, "height": 568})
    page = await with_a_refund_waiting(phone, server)
    await say(page, "Read me the terms.")
    await expect(last_line(page)).to_have_text("Read me the terms.")
    lines = page.locator("#lines")
    assert (await lines.bounding_box())["height"] >= 250
    for each in last_line(page), page.locator(".request"), page.locator("form"):
        await expect(each).to_be_in_viewport(ratio=0.99)
    assert await page.evaluate("document.documentElement.scrollWidth") == 320

    await button(page, "Approve").click()
    await expect(last_line(page)).to_contain_text("Clause 6:")
    await expect(page.locator(".customer").first).not_to_be_in_viewport()
    await lines.evaluate("lines => lines.scrollTop = 20")
    written = (await last_line(page).inner_text()).count("Clause")
    await expect(last_line(page)).to_contain_text(f"Clause {written + 2}:")
    assert await lines.evaluate("lines => lines.scrollTop") == 20


async def test_a_missing_api_key_is_named(browser, unstarted, anthropic):
    unstarted.should_log_an_error = True
    await unstarted.start(anthropic, key=None)
    page = await visit(browser, unstarted)
    await say(page, "Hello")
    await expect(page.locator(".note")).to_contain_text("ANTHROPIC_API_KEY")


async def test_a_store_that_was_removed_is_named_and_the_desk_works_again(browser, server):
    page = await with_a_refund_waiting(browser, server)
    await server.stop_gently()
    for file in (server.folder / "data").glob("agents.db*"):
        shutil.rmtree(file) if file.is_dir() else file.unlink()
    await server.start()
    await expect(last_line(page)).to_contain_text("agents.db has no conversation")
    await expect(page.locator(".request")).to_have_count(0)
    await say(page, "Hello")
    await expect(last_line(page)).to_contain_text("You wrote: Hello")

    await server.stop_gently()
    shutil.rmtree(server.folder / "data")
    await server.start()
    await expect(page.get_by_role("alert")).to_contain_text("The shop has no record of you.")
    await page.reload()
    await expect(button(page, "Send")).to_be_enabled()


async def test_a_store_that_is_removed_under_the_server_is_named(browser, server):
    page = await with_a_refund_waiting(browser, server)
    (server.folder / "data" / "agents.db").unlink()
    await button(page, "Approve").click()
    await expect(page.locator(".note")).to_contain_text(["has been removed", "Nothing was paid."])
    assert server.refunds() == []


async def test_a_store_that_fails_is_named_and_nothing_is_paid(browser, server):
    page = await with_a_refund_waiting(browser, server)
    server.rows("agents.db", "ALTER TABLE orchestrator_conversations RENAME TO elsewhere")
    await button(page, "Approve").click()
    await expect(page.locator(".note")).to_contain_text(["no such table", "Nothing was paid."])
    await say(page, "Hello")
    await expect(page.get_by_role("alert")).to_contain_text("no such table")
    await expect(page.get_by_role("status")).to_have_text("Not connected")
    assert server.refunds() == []


async def test_markup_stays_text_and_a_customer_reaches_only_their_own_chat(browser, server):
    first = await visit(context := await browser.new_context(), server)
    await say(first, MARKUP)
    await expect(last_line(first)).to_contain_text(f"You wrote: {MARKUP}")
    assert await first.locator("#lines img, #lines b").count() == 0
    await say(first, "I want a refund.")
    await expect(button(first, "Approve")).to_be_enabled()
    [request] = (await first.evaluate(RAW_COMMAND, {}))["pending"]
    [(chat,)] = server.rows("shop.db", "SELECT chat FROM customers")

    second = await visit(browser, server)
    await expect(second.get_by_role("status")).to_have_text("Customer 2")
    forged = {"type": "approve", "id": request["id"], "chat": chat}
    state = await second.evaluate(RAW_COMMAND, forged)
    assert (state["lines"][0]["text"], state["pending"]) == ("Hello", [])
    await expect(last_line(second)).to_contain_text("You wrote: Hello")
    assert server.refunds() == []
    cookie = {"name": "customer", "value": chat, "url": server.url}
    await second.context.add_cookies([cookie])
    assert (await second.evaluate(RAW_COMMAND, forged))["type"] == "problem"

    again = await visit(context, server)
    await expect(button(again, "Approve")).to_be_enabled()
    assert await again.title() == "Support desk"
