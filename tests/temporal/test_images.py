"""Images come back from a worker."""

from tests.images import MB, data_of, png
from tests.temporal.team import Puppet


async def test_a_sub_agents_images_cross_a_queue(orc):
    outcome = await orc.eval(Puppet, "AgentTool.call(East, 'show(png(1))') show(png(2))")
    assert data_of(outcome) == [png(1), png(2)]


async def test_a_submitted_run_has_its_images(orc):
    handle = await orc.submit(Puppet, "show(png(1))", queue="east")
    assert data_of(await handle.result()) == [png(1)]


async def test_images_count_once_although_a_turn_that_left_work_is_read_again(orc, notes):
    leaves_work = f'show(png(1, {2 * MB})) AgentTool.start_link(Local, "wait_for([[never]])")'
    script = f"""
        id = AgentTool.start_link(East).value
        AgentTool.call(id, '{leaves_work}')
        for n = 1, 4 do AgentTool.call(id, '1') end"""
    outcome = await orc.eval(Puppet, script, context=notes.context, max_tree_memory=32 * MB)
    assert data_of(outcome) == [png(1, 2 * MB)]


async def test_a_document_crosses_a_queue(orc):
    outcome = await orc.eval(Puppet, r"AgentTool.call(East, [[show('%PDF-1.7\xff')]])")
    assert [(m.media_type, m.data) for m in outcome.media] == [("application/pdf", b"%PDF-1.7\xff")]
