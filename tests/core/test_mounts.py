"""An agent works on a mounted folder, and its outcome has the changes."""

import pytest

from orchestrator import Budget, Config, ConfigError, Mount, Orchestrator, needs_approval
from orchestrator.testing import code
from tests.agents import agent
from tests.processes import SPIN
from tests.store.helpers import one_store_for_each_language


@pytest.fixture
def shop(tmp_path):
    (folder := tmp_path / "shop" / "src").mkdir(parents=True)
    for name, text in {"src/app.py": "A\n", "dead.py": "D\n", ".env": "SECRET\n"}.items():
        (folder.parent / name).write_text(text)
    return folder.parent


@pytest.fixture
def files(shop):
    return {"repo": Mount(shop, writable=True, exclude=[".env"])}


@pytest.fixture
def read(pick):
    return lambda name: pick(f"io.open('{name}'):read('a')", f"open('{name}').read()")


@pytest.fixture
def append(pick):
    lua = "do local f = io.open('repo/src/app.py', 'a') f:write('{}') f:close() end\n"
    return pick(lua, "with open('repo/src/app.py', 'a') as f: f.write('{}')\n").format


@pytest.fixture
def remove(pick):
    return pick("", "import os\n") + "os.remove('repo/dead.py')\n"


@needs_approval
def deploy() -> str:
    """Deploy."""
    return "deployed"


async def test_a_turn_has_its_own_files_and_all_the_changes_so_far(
    orc, shop, files, append, remove
):
    chat = await orc.start(agent(), files=files)
    first = await chat.eval(remove)
    assert (first.files, first.removed) == ({}, ["repo/dead.py"])
    second = await chat.eval(append("B"))
    assert (second.files, second.removed) == ({"repo/src/app.py": b"A\nB"}, [])
    changes = second.changes["repo"]
    assert (changes.files, changes.removed) == ({"src/app.py": b"A\nB"}, ["dead.py"])
    assert (shop / "src/app.py").read_text() == "A\n" and (shop / "dead.py").exists()
    changes.apply()
    assert (shop / "src/app.py").read_text() == "A\nB" and not (shop / "dead.py").exists()
    third = await chat.eval(append("C"))
    assert third.removed == [] and third.changes["repo"].removed == []
    assert "-B\n" in third.changes["repo"].diff()


async def test_a_file_that_came_and_went_in_one_turn_is_not_named(files):
    replies = code("open('repo/new', 'w').close()"), code("import os; os.remove('repo/new')")
    async with Orchestrator(Config(language="python")) as orc:
        outcome = await orc.execute(agent("Lead", *replies, "done"), "go", files=files)
    assert (outcome.files, outcome.removed, bool(outcome.changes["repo"])) == ({}, [], False)


async def test_the_model_is_told_the_outline_and_nothing_that_is_excluded(orc, files, tmp_path):
    for number in range(400):
        (folder := tmp_path / "lake" / f"day={number:03}").mkdir(parents=True)
        (folder / "part.csv").write_text("12345")
    lead = agent("Lead", "done")
    await orc.execute(lead, "go", files=files | {"lake": Mount(tmp_path / "lake")})
    told = lead.model.requests[0].messages[0].parts[0].content
    assert '"lake": a read-only folder, with 400 files of 2,000 bytes' in told
    assert '"src/app.py"' in told and '"day=000/" (1 files)' in told and "and more" in told
    assert len(told) < 2000 and ".env" not in told and str(tmp_path) not in told


async def test_a_turn_that_runs_out_of_time_still_has_its_changes(orc, files, append, language):
    lead = agent("Lead", code(append("B")), code(SPIN[language]))
    outcome = await orc.execute(lead, "go", files=files, budget=Budget(timeout=1.5))
    assert not outcome.ok and outcome.changes["repo"].files == {"src/app.py": b"A\nB"}


@one_store_for_each_language
async def test_a_store_holds_only_the_changes_and_a_resume_needs_the_mount(
    store, language, shop, files, append, remove, read
):
    (shop / "big").write_bytes(b"unchanged" * 1000)
    snippet = f"{append('C')}deploy()\n{append('D')}finish({read('repo/src/app.py')})"
    lead = agent(
        "Lead", code(remove + append("B")), code(snippet), tools=[deploy], language=language
    )
    async with Orchestrator(store=store) as orc:
        paused = await orc.execute(lead, "go", files=files)
    if store.startswith("sqlite"):
        stored = b"".join(
            path.read_bytes() for path in shop.parent.glob("agents.db*") if path.is_file()
        )
        assert b"unchanged" not in stored and bytes(shop) not in stored and b"A\nB" in stored
    async with Orchestrator(store=store) as orc:
        with pytest.raises(ConfigError, match="mount named 'repo'"):
            await orc.resume(lead, paused.conversation)
        chat = await orc.resume(lead, paused.conversation, files=files)
        outcome = await chat.approve(chat.pending[0].id)
    assert (outcome.value, outcome.removed) == ("A\nBCD", ["repo/dead.py"])
    assert outcome.changes["repo"].files == {"src/app.py": b"A\nBCD"}


async def test_a_sub_agent_gets_a_mount_as_it_is_and_changes_its_own_copy(
    orc, files, append, remove, read, pick
):
    sub = agent("Sub", code(f"{remove}{append('C')}"), "done")
    call = pick(
        "r = AgentTool.call(Sub, 'go', {}, {'repo'})",
        "r = AgentTool.call(Sub, 'go', {}, ['repo/'])",
    )
    seen = f"r.files['repo/src/app.py'], r.removed, {read('repo/src/app.py')}"
    script = f"{append('B')}{call}\nfinish({pick('{%s}', '[%s]') % seen})"
    outcome = await orc.eval(agent(agents=[sub]), script, files=files)
    assert outcome.unwrap() == [pick("A\nBC", b"A\nBC"), ["repo/dead.py"], "A\nB"]
    assert outcome.changes["repo"].removed == []
    assert '"repo": a folder that you can change' in str(sub.model.requests[0].messages)


async def test_a_sub_agent_with_a_mount_resumes_in_another_process(store, shop):
    sub = agent("Sub", code("deploy() finish(io.open('lake/dead.py'):read('a'))"), tools=[deploy])
    script = "finish(AgentTool.call(Sub, 'go', {}, {'lake'}).value)"
    lead, files = agent("Lead", code(script), agents=[sub]), {"lake": Mount(shop)}
    async with Orchestrator(store=store) as orc:
        paused = await orc.execute(lead, "go", files=files)
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, paused.conversation, files=files)
        assert (await chat.approve(chat.pending[0].id)).value == "D\n"


@pytest.mark.parametrize("name", ["/etc", "..", "repo/src", "other"])
async def test_a_snippet_can_hand_over_only_its_own_mounts(files, name):
    lead = agent(agents=[agent("Sub", "done")], language="python")
    async with Orchestrator() as orc:
        outcome = await orc.eval(
            lead, f"AgentTool.call(Sub, 'go', {{}}, {{{name!r}: True}})", files=files
        )
    assert "not a whole mount" in outcome.reason.message


async def test_agents_side_by_side_each_have_their_own_copy(orc, files, append):
    tasks = [(agent("Coder", code(append(letter)), "done"), "go") for letter in "XY"]
    outcome = await orc.parallel(tasks, files=files)
    assert {name: each.files for name, each in outcome.changes.items()} == {
        "0/repo": {"src/app.py": b"A\nX"},
        "1/repo": {"src/app.py": b"A\nY"},
    }


async def test_each_step_of_a_pipeline_continues_from_the_last(orc, shop, files, append, remove):
    steps = [(agent("Coder", code(each), "done"), "go") for each in (remove, *map(append, "XY"))]
    outcome = await orc.pipeline(steps, files=files)
    assert outcome.removed == ["repo/dead.py"]
    outcome.changes["repo"].apply()
    assert (shop / "src/app.py").read_text() == "A\nXY" and not (shop / "dead.py").exists()


async def test_a_folder_that_is_missing_is_a_mistake(orc, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot mount .*nowhere"):
        await orc.eval(agent(), "1", files={"repo": Mount(tmp_path / "nowhere")})
