"""PDFs, recordings and videos reach a model as images do, or it is told that they cannot."""

import base64
import json

import pydantic_ai
import pytest
from pydantic_ai.messages import BinaryContent
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

import orchestrator
from orchestrator import Agent, Orchestrator
from orchestrator.testing import code
from sandbox import Media, Sandbox
from sandbox.embedding import split_images
from tests.agents import agent
from tests.images import MB, png
from tests.provider import CHAT, MESSAGES, in_order, on, run_code

DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
FILES = {
    media_type: start + b"\xfb\x00" * 300
    for media_type, start in {
        "application/pdf": b"%PDF-1.7\n",
        "audio/wav": b"RIFF\x10\0\0\0WAVEfmt ",
        "audio/mpeg": b"ID3\x04\0",
        "audio/flac": b"fLaC\0",
        "audio/ogg": b"OggS\0",
        "audio/mp4": b"\0\0\0\x20ftypM4A ",
        "video/mp4": b"\0\0\0\x20ftypisom",
        "video/quicktime": b"\0\0\0\x14ftypqt  ",
        "video/webm": b"\x1aE\xdf\xa3\x9fB\x82\x84webm",
    }.items()
}
PDF, WAV, MP4 = FILES["application/pdf"], FILES["audio/wav"], FILES["video/mp4"]


def fetch(media_type: str) -> BinaryContent:
    return BinaryContent(FILES[media_type], media_type=media_type)


class Reader(Agent):
    """You read."""

    tools = [fetch, png]


def attached(request):
    contents = [part.content for message in request.messages[::2] for part in message.parts]
    items = [item for each in contents if isinstance(each, list) for item in each]
    return [(item.media_type, item.data) for item in items if isinstance(item, BinaryContent)]


def was_sent(data, request):
    body = json.dumps(request.body)
    return any(f(data).decode() in body for f in (base64.b64encode, base64.urlsafe_b64encode))


def told(request):
    return "\n".join([*request.results, *request.texts])


async def test_each_kind_is_shown_and_images_are_still_only_images(language):
    async with Sandbox(language, functions={"file": lambda t: FILES[t], "png": png}) as box:
        result = await box.run("\n".join(["show(png())", *(f"show(file('{t}'))" for t in FILES)]))
    assert result.images == [Media(png(), "image/png")]
    assert result.media == [*result.images, *(Media(data, t) for t, data in FILES.items())]


async def test_a_pdf_that_is_all_text_is_shown_from_lua():
    pdf = b"%PDF-1.4\n1 0 obj<<>>endobj\n%%EOF\n"
    async with Sandbox("lua", files={"a.pdf": pdf}) as box:
        result = await box.run("show(io.open('a.pdf'):read('a'))")
    assert result.media == [Media(pdf, "application/pdf")]


async def test_a_document_is_bounded_as_an_image_is():
    async with Sandbox("python") as box:
        result = await box.run(f"show(b'%PDF-1.7' + bytes({5 * MB}))")
    assert (result.media, "the limit is 5 MB" in result.error.message) == ([], True)


@pytest.mark.parametrize(
    ("data", "declared", "found"),
    [
        (b"\xff\xfb\x90\0", "audio/mpeg", "audio/mpeg"),
        (b"PK\x03\x04\xff", DOCX, DOCX),
        (FILES["video/webm"], "audio/webm;codecs=opus", "audio/webm"),
        (PDF, "application/octet-stream", "application/pdf"),
    ],
)
def test_a_declared_type_settles_what_the_bytes_leave_open(data, declared, found):
    record = {"data": base64.b64encode(data).decode(), "mime_type": declared}
    assert split_images(record)[1] == [Media(data, found)]


@pytest.mark.parametrize(
    "data", [b"\xff\xfb\x90\0", b"PK\x03\x04", "%PDF-1.7 is a header", b"ID3 x"]
)
def test_data_that_only_begins_alike_stays_data(data):
    assert split_images([data]) == ([data], [])


async def test_a_value_and_a_task_carry_media_and_no_base64(orc, pick):
    reader = agent("Reader", "read", language=None)
    task = pick("{'Sum it.', fetch('application/pdf')}", "['Sum it.', fetch('application/pdf')]")
    snippet = f"AgentTool.call(Reader, {task})\n{pick('return ', '')}fetch('audio/wav')"
    lead = agent("Lead", code(snippet), "done", tools=[fetch], agents=[reader])
    outcome = await orc.execute(lead, "go")
    asked, answered = reader.model.requests[0], lead.model.requests[1]
    assert attached(asked) == [("application/pdf", PDF)]
    assert attached(answered) == [("audio/wav", WAV)]
    assert max(len(asked.last), len(answered.last)) < 300
    assert (outcome.media, outcome.images) == ([Media(WAV, "audio/wav")], [])


async def test_any_other_file_is_its_text_or_is_described(orc):
    def files():
        return [
            BinaryContent(b"total,123", media_type="text/csv"),
            BinaryContent(b"PK\x03\x04" + b"\xff" * 5000, media_type="application/zip"),
        ]

    lead = agent("Lead", code("files()"), "done", tools=[files])
    await orc.execute(lead, "go")
    said = lead.model.requests[1].last
    assert "total,123" in said and "5,004 bytes of a kind that you cannot be sent" in said


async def test_a_model_without_vision_is_told_of_the_media_in_its_task(orc):
    reader = agent("Reader", "read", vision=False)
    lead = agent(tools=[fetch], agents=[reader])
    await orc.eval(lead, "AgentTool.call(Reader, fetch('application/pdf'))")
    request = reader.model.requests[0]
    assert (attached(request), "You cannot see the media" in request.last) == ([], True)


@pytest.mark.parametrize("protocol", ["tools", "text"])
def test_a_provider_gets_what_it_can_take_and_its_model_is_told_of_the_rest(provider, protocol):
    snippet = "show(fetch('application/pdf')) show(fetch('audio/wav')) return fetch('video/mp4')"
    first = [run_code(snippet)] if protocol == "tools" else f"```lua\n{snippet}\n```"
    provider.reply = in_order(first, "done")
    outcome = orchestrator.run(Reader, "go", protocol=protocol)
    assert (outcome.value, len(outcome.media), len(provider.requests)) == ("done", 3, 2)
    request, takes_all = provider.requests[1], provider.api.model.startswith("google")
    assert [was_sent(data, request) for data in (PDF, WAV, MP4)] == [True, takes_all, takes_all]
    assert told(request).count("was not sent") == (0 if takes_all else 2)


@on(MESSAGES)
def test_each_of_the_fallbacks_gets_what_it_can_take(provider):
    seen = []

    def answer(messages, info):
        seen.extend(item.data for item in messages[-1].parts[-1].content[1:])
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart("heard")])

    provider.reply = in_order(401)
    model = FallbackModel(provider.api.model, FunctionModel(answer))
    assert orchestrator.run(Reader, {"listen": WAV}, model=model).value == "heard"
    assert (seen, "cannot read that kind" in told(provider.requests[0])) == ([WAV], True)


@on(CHAT)
def test_a_document_that_a_server_refuses_costs_no_image(provider):
    usual = in_order([run_code("show(png(1)) show(fetch('application/pdf'))")], "done")
    provider.reply = lambda request: 400 if was_sent(PDF, request) else usual(request)
    assert orchestrator.run(Reader, "go").value == "done"
    assert provider.requests[-1].images == [("image/png", png(1))]
    assert "(application/pdf) was here" in told(provider.requests[-1])


async def test_a_resumed_chat_has_the_media(store):
    lead = agent("Lead", code("show(fetch('video/mp4'))"), "done", "again", tools=[fetch])
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        await chat.call("go")
        await chat.stop()
        await (await orc.resume(lead, chat.id)).call("more")
    assert attached(lead.model.requests[-1]) == [("video/mp4", MP4)]


async def test_a_trace_embeds_recordings_and_offers_documents(orc):
    outcome = await orc.eval(Reader, "show(fetch('application/pdf'))\nshow(fetch('audio/wav'))")
    html = outcome._repr_html_()
    pdf, wav = (base64.b64encode(data).decode() for data in (PDF, WAV))
    assert f'<a download="document-1.pdf" href="data:application/pdf;base64,{pdf}">' in html
    assert f'src="data:audio/wav;base64,{wav}"></audio>' in html


async def test_a_pydantic_ai_agent_gets_the_media_in_its_task(orc):
    seen = []

    def answer(messages, info):
        seen.append(messages[-1].parts[-1].content)
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart("read")])

    model = FunctionModel(answer, profile={"supports_video_input": False})
    lead = agent(tools=[fetch], agents=[pydantic_ai.Agent(model, name="Clerk")])
    for media_type in ("application/pdf", "video/mp4"):
        await orc.eval(lead, f"AgentTool.call(Clerk, fetch('{media_type}'))")
    (_, document), told = seen
    assert (document.data, "you cannot read that kind" in told) == (PDF, True)
