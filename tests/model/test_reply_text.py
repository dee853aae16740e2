"""The text of a reply: thoughts, tool calls that were written as text, and lone surrogates."""

import json
import time

import pytest
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from orchestrator import Orchestrator
from orchestrator.testing import code
from tests.agents import agent

CALL = '{"name": "run_code", "arguments": {"code": "finish(1)"}}'
LEAKS = {
    "bare": CALL,
    "in a list": f"[{CALL}]",
    "after prose": f"I will run it: {CALL}",
    "fenced": f"Running it.\n```json\n{CALL}\n```",
    "parameters": '{"type": "function", "name": "run_code", "parameters": {"code": "1"}}',
    "malformed": CALL[:-3],
    "tagged": f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\nOne moment.",
    "tagged, to a function": '<tool_call>{"name": "search", "arguments": {}}</tool_call>',
    "as XML": "<function=run_code>\n<parameter=code>1</parameter>\n</function>",
    "after a marker": '[TOOL_CALLS]run_code{"code": "1"}',
    "between special tokens": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.run_code:0"
        '<|tool_call_argument_begin|>{"code": "1"}<|tool_call_end|> Wait.'
    ),
    "between wide bars": (
        "<\uff5ctool\u2581call\u2581begin\uff5c>function<\uff5ctool\u2581sep\uff5c>run_code\n"
        '```json\n{"code": "1"}\n```<\uff5ctool\u2581call\u2581end\uff5c>'
    ),
    "as prefixed XML": (
        'So.\n<x:invoke name="run_code">\n<x:parameter name="code">1</x:parameter>\n</x:invoke>'
    ),
    "in a fence of its own": "```tool_code\nprint(default_api.search(query='a'))\n```\nWait.",
    "with bare keys": "<start_function_call>call:run_code{code:<escape>1<escape>}",
    "with no tag": "call:default_api:run_code{code: 1}",
    "to a recipient": '<|channel|>commentary to=functions.run_code <|message|>{"code": "1"}',
    "without its tokens": 'assistantcommentary to=functions.search json{"query": "a"}',
    "after a tag for code": '<|python_tag|>search.call(query="a")',
    "as Python": '[run_code(code="1")]',
    "as an action": 'Action: run_code\nAction Input: {"code": "1"}',
    "as its own tag": "<run_code>\nfinish(1)\n</run_code>",
    "in markup of no known model": '<<go>>run_code<~args~>{"code": "1"}<<stop>>',
}


@pytest.fixture
def language():
    return "lua"


@pytest.mark.parametrize("protocol", ["tools", "text"])
@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
async def test_a_tool_call_in_the_text_is_no_answer(orc, leak, protocol):
    Lead = agent("Lead", leak, code("finish(72)"), protocol=protocol)
    assert (await orc.execute(Lead, "go")).unwrap() == 72
    assert "tool call as text" in Lead.model.requests[1].last


async def test_a_leaked_final_result_is_not_taken_for_the_data(orc):
    leak = '{"name": "final_result", "arguments": {"a": 1}}'
    outcome = await orc.execute(agent("Lead", leak, repeat=True, returns=dict), "go")
    assert outcome.reason.error == "reached_max_retries"
    assert "tool call as text" in outcome.reason.message


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Heap", "arguments": ["fast", "small"]}',
        f"A call looks like {CALL}, with the code inside.",
        "Some models write <tool_call> before a call, as in `<tool_call>{...}`.",
        f"The format is:\n```xml\n<tool_call>{CALL}</tool_call>\n```\nThat is all.",
        "I used run_code to check it (twice)",
        "Kimi writes <|tool_call_begin|> before each call.",
        'You could write `run_code(code="1")` (if you like)',
        "Use mail(to=bob) or print(sep='')",
        "<think> is the tag that opens a thought.",
        "</think> is the tag that closes one.",
        'It stops at "</think>".',
        "The format is:\n<think>\nnotes\n</think>\nand then the answer.",
    ],
)
async def test_an_answer_that_only_mentions_a_call_or_a_tag_is_whole(orc, answer):
    assert (await orc.execute(agent("Lead", answer), "go")).unwrap() == answer


@pytest.mark.parametrize(
    "thought",
    [
        "<think>hm </think>",
        "hm\n</think>\n\n",
        "hm.</think>",
        "<think>\nIs </think> a tag?\n</think>",
    ],
)
async def test_a_thought_at_the_start_is_not_part_of_the_answer(orc, thought):
    assert (await orc.execute(agent("Lead", f"{thought}Yes."), "go")).unwrap() == "Yes."


async def test_code_in_a_later_thought_does_not_run(orc):
    reply = "Well.\n<think>\n```lua\nfinish(1)\n```\n</think>\n```lua\nfinish(7)\n```"
    assert (await orc.execute(agent("Lead", reply, protocol="text"), "go")).unwrap() == 7


RUNS = {
    "backticks in a block": lambda n: "```\nx\n" + "`" * n + "x",
    "shorter fences": lambda n: "`" * (n // 2) + "\n" + "`" * (n // 2 - 1),
    "tildes": lambda n: "~" * n + "`",
    "spaces after a fence": lambda n: "```" + " " * (n // 2) + "a" * (n // 2) + "`",
    "a long tag": lambda n: "```" + "a" * n + "`",
    "open strings": lambda n: "```python\n'''\\\n```\n```lua\n[[\n```\n" * (n // 30),
    "thoughts": lambda n: "<think>a </think>" * (n // 17),
    "call tags": lambda n: "<tool_call> a" * (n // 13),
    "brackets": lambda n: "<[" * (n // 2),
    "a tool's name": lambda n: "run_code<a> " * (n // 12) + ">",
    "labels": lambda n: "```lua\nx = 1\n```\n" + "a b <a_" * (n // 7),
    "escapes": lambda n: "```lua\n--" + "\\n a" * (n // 4) + " .\n```",
    "names": lambda n: "{" + '"name": "' * (n // 9) + '"args":',
}


@pytest.mark.parametrize("make", RUNS.values(), ids=RUNS)
async def test_a_reply_that_degenerates_is_read_in_linear_time(orc, make):
    Lead = agent("Lead", make(300_000), protocol="text", max_retries=0, max_iterations=1)
    started = time.process_time()
    outcome = await orc.execute(Lead, "go")
    # Quadratic time would be minutes.
    assert time.process_time() - started < 3 and outcome.usage.requests == 1


def replying(*replies):
    replies, usage = iter(replies), RequestUsage(input_tokens=1)
    return FunctionModel(lambda messages, info: ModelResponse(next(replies), usage=usage))


async def test_a_blank_part_between_two_words_is_kept_in_the_answer(orc):
    model = replying([TextPart("two"), TextPart(" "), TextPart("words")])
    assert (await orc.execute(agent(), "go", model=model)).unwrap() == "two words"


@pytest.mark.parametrize(
    "answer",
    [
        ToolCallPart("final_result", {"k\udc00": ["\ud83d", "\\ud83d", "\U0001f600"]}),
        ToolCallPart("final_result", r'{"k\udc00": ["\ud83d", "\\ud83d", "\ud83d\ude00"]}'),
        TextPart(r'{"k\udc00": ["\ud83d", "\\ud83d", "\ud83d\ude00"]}'),
    ],
    ids=["arguments as data", "arguments as JSON", "JSON in the text"],
)
async def test_lone_surrogates_are_replaced_in_the_result_the_history_and_the_store(
    answer, tmp_path
):
    Lead, model = agent(returns=dict), replying([ThinkingPart("hm \ud83d"), answer])
    async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
        chat = await orc.start(Lead, model=model)
        assert (await chat.call("go")).unwrap() == {"k\ufffd": ["\ufffd", "\\ud83d", "\U0001f600"]}
        messages = chat.messages
        await chat.stop()
        assert (await orc.resume(Lead, chat.id)).messages == messages
    assert messages[1].parts[0].content == "hm \ufffd"
    assert json.loads(ModelMessagesTypeAdapter.dump_json(messages))
