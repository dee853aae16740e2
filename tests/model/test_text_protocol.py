import pytest

from tests.agents import agent

FORMS = {
    "tagged": "```{tag}\nfinish(7)\n```",
    "capitalised": "```{Tag}\nfinish(7)\n```",
    "short tag": "```{short}\nfinish(7)\n```",
    "no tag": "```\nfinish(7)\n```",
    "crlf": "```{tag}\r\nx = 7\r\nfinish(x)\r\n```\r\n",
    "prose around": "I'll use ``` fences.\n\n```{tag}\nfinish(7)\n```\nThat's it.",
    "same line as prose": "Here: ```{tag}\nfinish(7)```",
    "one line": "```{tag} finish(7)```",
    "in a list": "1. Run:\n   ```{tag}\n   x = 7\n   finish(x)\n   ```",
    "long fence": "````{tag} title=a\nfinish(7)\n````",
    "tildes": "~~~{tag}\nfinish(7)\n~~~",
    "fence in a string": "```{tag}\ns = '```'\nfinish(7)\n```",
    "long string": "```{tag}\ns = {open}\n```sql\nselect 1\n```\n{close}\nfinish(7)\n```",
    "apostrophe in a comment": "```{tag}\n{comment} it's ``` here\nfinish(7)\n```",
    "think tag in a string": "```{tag}\ns = '<think>'\nfinish(7)\n```",
    "in thought": "<think>\n```{tag}\nfinish(1)\n```\n</think>\n```{tag}\nfinish(7)\n```",
    "unopened thought": "```{tag}\nfinish(1)\n```\n</think>\n```{tag}\nfinish(7)\n```",
    "two blocks": "```{tag}\nx = 7\n```\nthen\n```{tag}\nfinish(x)\n```",
    "made-up output": "It prints\n```\nfinish(1)\n```\n```{tag}\nfinish(7)\n```",
    "data first": '```json\n{{"a": 1}}\n```\n```{tag}\nfinish(7)\n```',
}
WORDS = {
    "lua": {
        "tag": "lua",
        "Tag": "Lua",
        "short": "LUA",
        "open": "[==[",
        "close": "]==]",
        "comment": "--",
    },
    "python": {
        "tag": "python",
        "Tag": "Python",
        "short": "py",
        "open": "'''",
        "close": "'''",
        "comment": "#",
    },
}


async def told(orc, reply):
    """Return the message that the model is sent after it gives this reply."""
    Lead = agent("Lead", reply, "done", protocol="text")
    outcome = await orc.execute(Lead, "go")
    assert outcome.output == ""
    return Lead.model.requests[1].last


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
async def test_code_is_found_as_models_write_it(orc, language, form):
    Lead = agent("Lead", form.format(**WORDS[language]), protocol="text")
    assert (await orc.execute(Lead, "go")).unwrap() == 7
    assert Lead.model.requests[0].tools == []


async def test_a_block_that_was_cut_off_is_not_run(orc, language):
    assert "cut off" in await told(orc, f"```{language}\nprint('half')\nx = ")


async def test_after_a_failed_block_the_rest_do_not_run(orc):
    assert "did not run" in await told(orc, "```\nnope()\n```\n```\nprint('second')\n```")


async def test_the_other_language_is_not_run(orc, language, pick):
    other = pick("python", "lua")
    assert f"Only {language.title()} runs" in await told(orc, f"```{other}\nprint(1)\n```")


async def test_a_string_left_open_is_a_syntax_error(orc, language):
    assert "Error (syntax)" in await told(orc, f"```\ns = {WORDS[language]['open']} a\n```")


@pytest.mark.parametrize("reply", ["", "  \n", "<think>still thinking"])
async def test_an_empty_reply_is_not_an_answer(orc, reply):
    assert "empty" in await told(orc, reply)


async def test_a_reply_without_code_is_the_answer_less_its_thoughts(orc):
    answer = "Use:\n```sql\nselect 1\n```"
    Lead = agent("Lead", f"<think>hm</think>\n{answer}", protocol="text")
    assert (await orc.execute(Lead, "go")).value == answer
