"""Measures `help("some words")` on about 500 real tools: `python -m tests.benchmarks.tool_search`.

The tools are the operations of seven AWS services, with the descriptions and parameters that
botocore ships, so it needs `pip install botocore`. Nothing connects to AWS. The queries in
tool_search_queries.txt are model-written and model-labelled.
"""

import gzip
import json
import re
import statistics
import time
from contextlib import asynccontextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import anyio

from orchestrator import Orchestrator
from orchestrator._spec.declarations.tools import ServerFunctions, ToolServer
from tests.agents import agent

SERVICES = ("s3", "iam", "sqs", "sns", "lambda", "dynamodb", "secretsmanager")
TYPES = {"structure": "object", "map": "object", "list": "array", "boolean": "boolean"}
TYPES |= {"integer": "integer", "long": "integer"}


class Service(ToolServer):
    def __init__(self, service):
        self.name = service.title()
        folder = max(Path(find_spec("botocore").origin).with_name("data").glob(f"{service}/*"))
        model = json.loads(gzip.decompress((folder / "service-2.json.gz").read_bytes()))
        operations = model["operations"].values()
        self.functions = [self._function(each, model["shapes"]) for each in operations]

    def _function(self, operation, shapes):
        members = shapes.get(operation.get("input", {}).get("shape"), {}).get("members", {})
        kinds = {name: shapes[member["shape"]]["type"] for name, member in members.items()}
        properties = {name: {"type": TYPES.get(kind, "string")} for name, kind in kinds.items()}
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", operation["name"])
        text = re.sub(r"<[^>]*>", "", operation.get("documentation", "").replace("</p>", "\n\n"))
        return SimpleNamespace(
            name=f"{self.name}.{name.lower()}",
            description=text.strip(),
            inputs={"type": "object", "properties": properties},
            returns=None,
            marks={},
        )

    @asynccontextmanager
    async def connect(self, on_lost):
        yield ServerFunctions(self.functions)


async def main():
    services = [Service(name) for name in SERVICES]
    names = {function.name for service in services for function in service.functions}
    print(f"{len(names)} tools from botocore {version('botocore')}")
    lead = agent("Lead", lambda request: request.instructions, tools=services)
    async with Orchestrator() as orc:
        for docs in ("full", "on_demand"):
            prompt = (await orc.execute(lead, "go", tool_docs=docs)).unwrap()
            print(f"The prompt with {docs}: {len(prompt):,} characters")
        chat = await orc.start(lead, tool_docs="on_demand", binding_scope="conversation")
        await chat.eval("1")
        seconds, lengths = [], []
        text = Path(__file__).with_name("tool_search_queries.txt").read_text()
        for title, *lines in map(str.splitlines, text.split("\n\n")):
            ranks = []
            for query, wanted in (line.split(" -> ") for line in lines):
                assert names.issuperset(wanted.split()), wanted
                began = time.perf_counter()
                answer = (await chat.eval(f"help({query!r})")).value or ""
                seconds.append(time.perf_counter() - began)
                lengths.append(len(answer))
                found = [name for name in re.findall(r"(?m)^\w+\.\w+", answer) if name in names]
                ranks.append(next((n for n, x in enumerate(found, 1) if x in wanted.split()), 99))
            hits = ", ".join(f"top {n}: {sum(rank <= n for rank in ranks)}" for n in (1, 3, 10))
            print(f"{title} Of {len(ranks)}, {hits}")
    print(f"The first search, which builds the index: {seconds[0] * 1000:.0f} ms")
    print(f"A later snippet that searches: {statistics.median(seconds) * 1000:.1f} ms (median)")
    print(f"An answer: {statistics.median(lengths):,.0f} characters, and {max(lengths):,} at most")


if __name__ == "__main__":
    anyio.run(main)
