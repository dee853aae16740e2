"""Long output and long error messages keep their head and their tail, and count the rest."""

import re
import time

import pytest

from sandbox import Limits, Sandbox
from sandbox.embedding import cut

LIMIT = 2**20


def assert_is_cut_from(shown, whole):
    head, count, tail = re.split(r"\n\[([\d,]+) characters omitted\]\n", shown)
    assert whole.startswith(head) and whole.endswith(tail)
    assert len(head) + int(count.replace(",", "")) + len(tail) == len(whole)
    return head, tail


@pytest.mark.parametrize("size", [LIMIT // 2 - 1, LIMIT // 2, LIMIT // 2 + 2, LIMIT])
async def test_output_up_to_the_limit_is_whole(box, size):
    text = ("a" + "é" * (size // 2 - 1)).ljust(size // 2 + size % 2, "z")
    output = (await box.run("print(text)", inputs={"text": text})).output
    assert len(output.encode()) == size and output == f"{text}\n"


@pytest.mark.parametrize("unit", ["x", "é", "東", "🚀"])
async def test_one_long_print_is_cut_between_characters(box, unit):
    text = f"a{unit * LIMIT}yz"
    output = (await box.run("print(text)", inputs={"text": text})).output
    for part in assert_is_cut_from(output, f"{text}\n"):
        assert LIMIT // 2 - 4 < len(part.encode()) <= LIMIT // 2


async def test_each_run_has_its_own_head_and_tail(box, pick):
    code = pick(
        "for i = 1, n do print(i .. ('é'):rep(99)) end",
        "for i in range(1, n + 1): print(str(i) + 'é' * 99)",
    )
    for count in (20_000, 3_000, 1, 7_000):
        whole = "".join(f"{i}{'é' * 99}\n" for i in range(1, count + 1))
        output = (await box.run(code, inputs={"n": count})).output
        if len(whole.encode()) > LIMIT:
            assert_is_cut_from(output, whole)
        else:
            assert output == whole


async def test_a_snippet_that_is_killed_keeps_the_end_of_its_output(language, pick):
    code = pick(
        "print(text); print('the summary'); while true do end",
        "print(text); print('the summary')\nwhile True: pass",
    )
    async with Sandbox(language, limits=Limits(timeout=0.5)) as box:
        result = await box.run(code, inputs={"text": "x" * 3 * LIMIT})
    assert result.error.kind == "timeout"
    assert_is_cut_from(result.output, "x" * 3 * LIMIT + "\nthe summary\n")


async def test_a_flood_costs_the_host_no_work(box, pick):
    code = pick(
        "local line = ('x'):rep(9999); for i = 1, 5e4 do print(line) end",
        "for i in range(50_000): print('x' * 9999)",
    )
    before = time.thread_time()
    output = (await box.run(code)).output
    assert time.thread_time() - before < 0.1
    assert f"[{500_000_000 - LIMIT:,} characters omitted]" in output


@pytest.mark.parametrize("size", [10_001, 40_000_000])
async def test_a_long_error_keeps_both_ends(box, pick, size):
    code = pick(
        "error('first' .. ('x'):rep(n) .. 'last')", "raise Exception(f'first{\"x\" * n}last')"
    )
    message = (await box.run(code, inputs={"n": size})).error.message
    head, tail = assert_is_cut_from(message, pick("", "Exception: ") + f"first{'x' * size}last")
    assert len(head) == len(tail) == 5_000


async def test_a_functions_long_error_counts_all_that_is_missing(language):
    text = f"first{'x' * 50_000}last"

    def fail():
        raise ValueError(text)

    async with Sandbox(language, functions={"fail": fail}) as box:
        assert_is_cut_from((await box.run("fail()")).error.message, f"ValueError: {text}")


async def test_output_that_is_cut_again_counts_all_that_is_missing(box):
    text = "é" * LIMIT + "x" * LIMIT
    output = (await box.run("print(text)", inputs={"text": text})).output
    assert_is_cut_from(cut(output, 1000), f"{text}\n")


async def test_a_warning_is_printed_by_each_snippet_that_gives_it(python):
    for _ in range(2):
        result = await python.run("import warnings\nfor _ in 'ab': warnings.warn('careful')")
        assert re.fullmatch(r"<snippet \d>:2: UserWarning: careful\n", result.output)


async def test_a_snippet_can_silence_warnings(python):
    await python.run("import warnings; warnings.simplefilter('ignore')")
    assert (await python.run("warnings.warn('careful')")).output == ""


@pytest.mark.parametrize("count", [3, 5_000, 80_000, 200_000])
async def test_every_short_line_before_a_kill_is_kept_once(language, pick, count):
    code = pick(
        "for i = 1, n do print('é' .. i) end printed() print('last') while true do end",
        "for i in range(1, n + 1): print(f'é{i}')\nprinted()\nprint('last')\nwhile True: pass",
    )
    whole = "".join(f"é{i}\n" for i in range(1, count + 1)) + "last\n"
    async with Sandbox(language, functions={"printed": lambda: None}) as box:
        await box.run("print('an earlier run')")
        result = await box.run(code, inputs={"n": count}, timeout=1 + count / 100_000)
        assert (await box.run("print('next')")).output == "next\n"
    assert result.error.kind == "timeout"
    if len(whole.encode()) > LIMIT:
        assert_is_cut_from(result.output, whole)
    else:
        assert result.output == whole


async def test_a_snippet_that_is_killed_as_it_prints_has_no_gap_and_no_repeat(box, pick):
    code = pick("for i = 1, 1e9 do print(i) end", "for i in range(1, 10**9): print(i)")
    for timeout in (0.02, 0.05, 0.5):
        output = (await box.run(code, timeout=timeout)).output
        for part in re.split(r"\d*\n\[.*\]\n\d*", output):
            numbers = [int(line) for line in part.split("\n")[:-1] if line]
            assert [each - 1 for each in numbers[1:]] == numbers[:-1]
    assert numbers


async def test_a_crash_keeps_what_was_printed(python):
    result = await python.run("import os\nprint('before')\nos._exit(1)")
    assert result.output == "before\n"


async def test_what_was_printed_outlives_a_print_for_which_the_stack_has_no_room(python):
    code = """
def down():
    try: down()
    except RecursionError: print("x" * 20_000)
print("first")
down()
"""
    assert (await python.run(code)).output == "first\n" + "x" * 20_000 + "\n"


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("print(); print(1, 2.5, None, True, 'a')", "\n1 2.5 None True a\n"),
        ("print('\\ud800')", "\ufffd\n"),
        ("sys.stdout.reconfigure(newline='\\r\\n'); print('a')", "a\r\n"),
        ("sys.stdout.write = lambda text: sys.stderr.write(text.upper()); print('a')", "A\n"),
        ("class A:\n def __str__(self): print('b'); return 'c'\nprint('a', A())", "a b\nc\n"),
    ],
)
async def test_print_follows_its_values_and_its_stream(python, code, output):
    assert (await python.run(f"import sys\n{code}")).output == output
