"""Audit the licences of the packages installed beside this one.

A lead agent writes Lua that fans batches of packages out to reviewers, who write Python. Give a
model as the argument, such as openai:gpt-5.4, to have it write that code.
"""

import sys
from importlib import metadata
from typing import Literal

from pydantic import BaseModel

import orchestrator
from orchestrator import Agent, Config
from orchestrator.testing import ScriptedModel, code

Kind = Literal["permissive", "weak copyleft", "strong copyleft", "unknown"]


class Finding(BaseModel):
    package: str
    licence: str
    kind: Kind


class Report(BaseModel):
    packages: int
    by_kind: dict[Kind, int]
    needs_attention: list[Finding]


def installed_packages() -> list[str]:
    """The names of all the installed packages."""
    return sorted({distribution.name for distribution in metadata.distributions()}, key=str.lower)


def declared_licences(package: str) -> list[str]:
    """What a package's metadata says about its licence, the most exact statement first."""
    fields = metadata.metadata(package)
    classifiers = [c for c in fields.get_all("Classifier", []) if c.startswith("License ::")]
    statements = [
        fields.get("License-Expression", ""),
        " OR ".join(classifier.rpartition(" :: ")[2] for classifier in classifiers),
        fields.get("License", "").strip().partition("\n")[0],
    ]
    return [statement for statement in statements if statement]


class Reviewer(Agent):
    """You classify the licence of each package in the list that you are given."""

    tools = [declared_licences]
    returns = list[Finding]
    config = Config(language="python")


class Auditor(Agent):
    """You audit the licences of all the installed packages.

    Hand them to reviewers in batches of ten. Whatever is not permissive needs attention.
    """

    tools = [installed_packages]
    agents = [Reviewer]
    returns = Report
    config = Config(language="lua", sandbox_timeout=300)


AUDITOR_CODE = """
local names, tasks = installed_packages(), {}
for first = 1, #names, 10 do
  tasks[#tasks + 1] = {Reviewer, table.move(names, first, math.min(first + 9, #names), 1, {})}
end
local report = {packages = 0, by_kind = {}, needs_attention = {}}
for _, outcome in ipairs(AgentTool.gather(tasks)) do
  for _, finding in ipairs(outcome:unwrap()) do
    report.packages = report.packages + 1
    report.by_kind[finding.kind] = (report.by_kind[finding.kind] or 0) + 1
    if finding.kind ~= "permissive" then table.insert(report.needs_attention, finding) end
  end
end
finish(report)
"""

REVIEWER_CODE = r"""
import re
KINDS = {
    "strong copyleft": r"\bA?GPL|GNU (Affero )?General",
    "weak copyleft": r"\b(LGPL|MPL|EPL)|Mozilla|Lesser",
    "permissive": r"\b(MIT|BSD|Apache|ISC|PSF|ZPL|Zope|Python|Unlicense)",
}
def review(package):
    statements = declared_licences(package)
    for licence in statements:
        for kind, pattern in KINDS.items():
            if re.search(pattern, licence):
                return {"package": package, "licence": licence, "kind": kind}
    return {"package": package, "licence": (statements or ["none declared"])[0], "kind": "unknown"}
finish([review(package) for package in batch])
"""


def scripted_reply(request):
    if request.instructions.startswith("You audit"):
        return code(AUDITOR_CODE)
    return code(f"batch = {request.task}{REVIEWER_CODE}")


def main(model: str | None = None) -> int:
    if not model:
        print("No model was given, so the replies are scripted. They hold only code:")
        print("every figure below is computed in the sandbox, from this environment.\n")
    config = None
    if not model and sys.platform != "linux":
        print("Only Linux can confine a sandbox. This code is our own, so it runs unconfined.\n")
        config = orchestrator.Config(isolation="process")
    try:
        replies = model or ScriptedModel(scripted_reply)
        outcome = orchestrator.run(Auditor, "Audit.", model=replies, config=config)
        report = outcome.unwrap()
    except orchestrator.OrchestratorError as error:
        print(f"The audit failed: {error}", file=sys.stderr)
        return 1
    reviewers = sum(node.name == "Reviewer" for node in outcome.trace.walk())
    print(f"{report.packages} packages, {reviewers} reviewers, {outcome.usage.requests} requests")
    for kind, count in sorted(report.by_kind.items(), key=lambda item: -item[1]):
        print(f"{count:5} {kind}")
    print("\nNeeds attention:")
    for finding in report.needs_attention:
        print(f"  {finding.package}: {finding.licence} ({finding.kind})")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
