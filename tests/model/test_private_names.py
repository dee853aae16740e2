"""Each private name that we use of a dependency exists, and does what we use it for."""

import logging

import jsonschema
import pydantic_ai
from ipykernel.comm.comm import BaseComm
from ipykernel.kernelbase import Kernel
from jupyter_client.session import Session
from mcp import Client
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from pydantic import Field
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import CombinedToolset, FunctionToolset

from orchestrator._mcp.repl import state_of
from orchestrator._model import pydantic_ai_internals
from orchestrator._notebook.widgets import ipykernel_internals
from orchestrator._spec.validation.json_unevaluated import followed


def test_pydantic_ai_has_a_providers_own_client():
    provider = OpenAIProvider(api_key="unused")
    pydantic_ai_internals.refresh_http_client(OpenAIChatModel("any", provider=provider))
    assert pydantic_ai_internals.own_http_client(provider) is not None


def test_pydantic_ai_takes_the_framing_setting_in_a_requests_parameters():
    plain = pydantic_ai.models.ModelRequestParameters()
    framed = pydantic_ai_internals.with_framing_setting(plain, {"framing_announcement": "never"})
    assert framed._framing_announcement == "never"


def test_pydantic_ai_has_an_agents_literal_instructions():
    agent = pydantic_ai.Agent(instructions=["First.", lambda: "Not run."], system_prompt="Second.")
    assert [*pydantic_ai_internals.literal_instructions(WrapperAgent(agent))] == [
        "First.",
        "Second.",
    ]


async def test_pydantic_ai_has_the_function_behind_a_tool():
    def pay(to: str = Field(alias="payee")):
        """Pay."""

    run = pydantic_ai.RunContext(deps=None, model=None, usage=pydantic_ai.RunUsage())
    with pydantic_ai_internals.abandon_threads_on_cancel():
        tools = await CombinedToolset([own := FunctionToolset([pay])]).get_tools(run)
    assert pydantic_ai_internals.source_of(tools["pay"]).toolset is own
    schema = pydantic_ai_internals.function_schema_of(tools["pay"])
    assert (schema.function, schema.single_arg_name) == (pay, None)
    assert schema.parameter_names == {"payee": "to"}


def test_jsonschema_follows_a_reference():
    validator = jsonschema.Draft202012Validator({"$defs": {"a": {"type": "null"}}})
    assert followed(validator, "#/$defs/a")[1] == {"type": "null"}


async def test_the_mcp_sdk_keeps_a_sessions_state():
    server = MCPServer("state", log_level="CRITICAL")

    @server.tool()
    def kind(request: Context) -> str:
        return type(state_of(request.session)).__name__

    async with Client(server) as client:
        assert (await client.call_tool("kind")).content[0].text == "dict"


def test_ipykernel_has_a_cells_client_and_routes_a_comms_messages():
    assert ipykernel_internals.is_supported()
    kernel, comm, seen = Kernel(), BaseComm(primary=False), []
    kernel.set_parent([b"front end"], {})
    assert ipykernel_internals.client_of_running_cell(kernel) == [b"front end"]
    ipykernel_internals.watch_arrivals(comm, seen.append)
    comm._reply_subshell_for({"content": {}}, None)
    assert seen == [{"content": {}}]


def test_ipykernel_aborts_one_request_and_its_whole_queue():
    session, sent, asked = Session(), [], []
    session.send = lambda stream, kind, content, **_: sent.append((kind, content["status"]))
    kernel = Kernel(session=session, log=logging.getLogger(__name__))
    ipykernel_internals.abort_request(kernel, None, session.msg("execute_request"), [b"front end"])
    assert sent == [("execute_reply", "aborted")]
    ipykernel_internals.guard_queue(kernel, lambda: asked.append("asked"))
    kernel._abort_queues()
    assert asked == ["asked"]


def test_pydantic_ai_says_which_files_a_profile_rules_out():
    video = pydantic_ai.BinaryContent(b"", media_type="video/mp4")
    assert pydantic_ai_internals.unsupported_file_input(video, {"supports_video_input": False})
    assert pydantic_ai_internals.unsupported_file_input(video, {}) is None
