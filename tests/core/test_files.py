"""`files=` gives an agent a working folder, and `outcome.files` has what it made there."""

import anyio
import pytest

from orchestrator import Config, ConfigError, Orchestrator
from orchestrator.testing import code
from tests.agents import Shout, agent
from tests.processes import OUT_OF_MEMORY, SPIN
from tests.store.helpers import one_store_for_each_language


@pytest.fixture
def read(pick):
    return lambda name: pick(f"io.open('{name}'):read('a')", f"open('{name}').read()")


@pytest.fixture
def save(pick):
    """Write a statement that saves an expression's value in a file."""
    lua = "do local f = io.open('{}', 'w') f:write({}) f:close() end\n"
    return lambda name, text: pick(lua, "with open('{}', 'w') as f: f.write({})\n").format(
        name, text
    )


async def test_an_agent_works_on_copies_and_gives_back_what_it_made_or_changed(
    orc, read, save, tmp_path
):
    (notes := tmp_path / "notes.txt").write_text("first")
    snippet = save("copy.txt", read("notes.txt")) + save("notes.txt", "'second'")
    lead = agent("Lead", code(snippet), "done")
    outcome = await orc.execute(lead, "go", files={"notes.txt": notes, "same.csv": b"n\n5\n"})
    assert outcome.files == {"copy.txt": b"first", "notes.txt": b"second"}
    assert notes.read_text() == "first"
    told = lead.model.requests[0].messages[0].parts[0].content
    assert '- "notes.txt": 5 bytes\n- "same.csv": 4 bytes' in told


async def test_a_turn_that_ends_in_a_cancel_still_gives_its_files(orc, save, language):
    lead = agent("Lead", code(save("a.txt", "'a'")), code(SPIN[language]), max_retries=0)
    outcome = await orc.execute(lead, "go", files={}, sandbox_timeout=1)
    assert (outcome.reason.error, outcome.files) == ("reached_max_retries", {"a.txt": b"a"})


@pytest.mark.parametrize("scope", ["iteration", "turn", "conversation"])
async def test_files_last_for_the_chat_with_their_changes(orc, read, save, scope):
    chat = await orc.start(agent(), files={"a.txt": b"given"}, binding_scope=scope)
    assert (await chat.eval(save("a.txt", "'changed'"))).files == {"a.txt": b"changed"}
    second = await chat.eval(f"finish({read('a.txt')})")
    assert (second.value, second.files) == ("changed", {})


async def test_each_snippets_files_are_given_back_although_each_has_a_new_guest(orc, save):
    lead = agent("Lead", code(save("a.txt", "'a'")), code(save("b.txt", "'b'")), "done")
    outcome = await orc.execute(lead, "go", files={}, binding_scope="iteration")
    assert outcome.files == {"a.txt": b"a", "b.txt": b"b"}


async def test_a_chat_that_is_first_given_files_later_keeps_its_variables(orc, read, pick):
    lead = agent("Lead", code(f"finish(x {pick('..', '+')} {read('a.txt')})"))
    chat = await orc.start(lead, binding_scope="conversation")
    await chat.eval("x = 'a'")
    assert (await chat.call("go", files={"a.txt": b"b"})).value == "ab"


async def test_a_message_does_not_overtake_one_whose_files_are_being_read(orc):
    lead = agent("Lead", "noted", repeat=True)
    chat = await orc.start(lead)
    await anyio.gather(chat.call("first", files={"a": b""}), chat.call("second"))
    assert [request.task for request in lead.model.requests] == ["first", "second"]


async def test_files_that_do_not_fit_beside_the_earlier_ones_cancel_only_that_turn(orc):
    lead = agent("Lead", "noted", binding_scope="conversation", sandbox_disk=2**20)
    chat = await orc.start(lead, files={"a": b"x" * 700_000})
    assert "disk" in (await chat.call("go", files={"b": b"x" * 700_000})).reason.message
    assert (await chat.call("go")).value == "noted"


@pytest.mark.parametrize("scope", ["iteration", "turn", "conversation"])
@one_store_for_each_language
async def test_files_are_saved_with_a_store(store, language, read, save, scope):
    lead, long_name = agent(binding_scope=scope), "/".join(["é" * 100] * 10)
    async with Orchestrator(Config(language=language), store=store) as orc:
        chat = await orc.start(lead, files={"a.txt": b"given", long_name: b"long"})
        await chat.eval(save("a.txt", "'changed'"))
    async with Orchestrator(Config(language=language), store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        outcome = await chat.eval(f"finish({read('a.txt')})")
        assert (outcome.value, outcome.files) == ("changed", {})
        assert (await chat.eval(f"finish({read(long_name)})")).value == "long"


async def test_a_deleted_file_stays_deleted_after_a_resume(store):
    lead = agent(language="python", binding_scope="conversation")
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead, files={"a.txt": b"a"})
        await chat.eval("import os; os.remove('a.txt')")
    async with Orchestrator(store=store) as orc:
        assert (await (await orc.resume(lead, chat.id)).eval("import os; os.listdir()")).value == []


async def test_a_snippet_hands_files_to_sub_agents_and_gets_theirs_back(orc, read, save, pick):
    sub = agent("Sub", code(save("out.txt", read("in.txt"))), "done")
    script = save("in.txt", "'mine'") + pick(
        """local gathered = AgentTool.gather{{Sub, "go", nil, {"in.txt"}}}[1]
        return {
          AgentTool.call(Sub, "go", nil, {"in.txt"}).files, gathered.files, gathered:unwrap(),
          AgentTool.parallel{{Sub, "go", {}, {["in.txt"] = "text"}}}.files,
        }""",
        """[gathered] = AgentTool.gather([(Sub, "go", None, ["in.txt"])])
[AgentTool.call(Sub, "go", files=["in.txt"]).files, gathered.files, gathered.unwrap(),
 AgentTool.parallel([(Sub, "go", {}, {"in.txt": "text"})]).files]""",
    )
    mine, text = pick(("mine", "text"), (b"mine", b"text"))
    outcome = await orc.eval(agent(agents=[sub]), script, files={})
    assert outcome.unwrap() == [{"out.txt": mine}, {"out.txt": mine}, "done", [{"out.txt": text}]]


async def test_an_outcomes_files_outlive_a_kill(orc, save, language):
    sub = agent("Sub", code(save("out.txt", "'a'")), "done")
    chat = await orc.start(agent(agents=[sub]), binding_scope="conversation")
    await chat.eval("r = AgentTool.call(Sub, 1, {}, {})")
    assert (await chat.eval(OUT_OF_MEMORY[language])).reason.error == "memory"
    assert list((await chat.eval("finish(r.files)")).value) == ["out.txt"]


async def test_a_file_that_is_too_large_to_send_back_does_not_cost_the_answer(orc, save, pick):
    big = pick("('x'):rep(26e6)", "'x' * 26_000_000")
    sub = agent("Sub", code(save("big", big) + save("small", "''")), "done")
    outcome = await orc.eval(agent(agents=[sub]), "finish(AgentTool.call(Sub, 1, {}, {}))")
    assert outcome.value == ["ok", "done", {"big": False, "small": pick("", b"")}]


@pytest.mark.parametrize("name", ["../out", "/etc/passwd"])
async def test_a_name_that_leaves_the_folder_is_refused(orc, pick, name):
    sub = agent("Sub", "never")
    with pytest.raises(ConfigError, match="files cannot be used"):
        await orc.execute(sub, "go", files={name: b""})
    files = pick(f"{{['{name}'] = ''}}", f"{{'{name}': ''}}")
    outcome = await orc.eval(agent(agents=[sub]), f"AgentTool.call(Sub, 1, {{}}, {files})")
    assert "cannot be given these inputs or files" in outcome.reason.message
    assert sub.model.requests == []


async def test_parallel_keeps_its_agents_files_apart_and_a_pipeline_passes_them_on(orc, read, save):
    first = agent("First", code(save("b", read("a"))), "done")
    second = agent("Second", code(save("c", read("b"))), "done")
    outcome = await orc.parallel([(first, 1), (Shout, "x"), (first, 1)], files={"a": b"1"})
    assert outcome.files == {"0/b": b"1", "2/b": b"1"}
    outcome = await orc.pipeline([(first, 1), (Shout, "x"), (second, 1)], files={"a": b"1"})
    assert outcome.files == {"b": b"1", "c": b"1"}


@one_store_for_each_language
async def test_an_upload_is_there_for_the_next_question_also_after_a_resume(store, language, read):
    lead = agent("Lead", "noted", code(f"finish({read('a.txt')})"), language=language)
    async with Orchestrator(store=store) as orc:
        first = await orc.execute(lead, "Keep this.", files={"a.txt": b"a"})
        chat = await orc.resume(lead, first.conversation)
        assert (await chat.call("What does it say?")).value == "a"


async def test_each_turn_names_what_it_has_removed(orc, pick):
    chat = await orc.start(agent(), files={"dead": b"1", "old": b"2", "kept": b"3"})
    start = pick("", "import os\n")
    first = await chat.eval(f"{start}os.remove('dead')\nos.rename('old', 'new')")
    assert (first.files, first.removed) == ({"new": b"2"}, ["dead", "old"])
    assert (await chat.eval(f"{start}os.remove('new')")).removed == ["new"]
    assert (await chat.eval("1")).removed == []


async def test_a_pipeline_does_not_bring_back_a_removed_file():
    first = agent("First", code("import os; os.rename('a', 'b')"), "moved")
    second = agent("Second", code("import os; finish(os.listdir())"))
    async with Orchestrator(Config(language="python")) as orc:
        outcome = await orc.pipeline([(first, "go"), (second, "go")], files={"a": b"1"})
    assert (outcome.value, outcome.files, outcome.removed) == (["b"], {"b": b"1"}, ["a"])


async def test_only_the_disk_limit_bounds_a_root_agents_files():
    write = "with open('big', 'wb') as f:\n    for _ in range(40): f.write(bytes(2**20))"
    async with Orchestrator(Config(language="python", max_tree_memory=16 * 2**20)) as orc:
        outcome = await orc.eval(agent(), write, files={})
    assert outcome.ok and len(outcome.files["big"]) == 40 * 2**20
