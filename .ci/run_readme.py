"""Runs the examples of the README in the current folder, and compares what they print with it."""

import re
import subprocess
import sys
from pathlib import Path

import orchestrator
import sandbox

EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)

for package in (orchestrator, sandbox):
    if not Path(package.__file__).is_relative_to(sys.prefix):
        sys.exit(f"{package.__file__} is not the installed copy")

examples = EXAMPLE.findall(Path("README.md").read_text(encoding="utf-8"))
if not examples:
    sys.exit("the README has no example")
for code, expected in examples:
    printed = subprocess.check_output([sys.executable, "-I", "-c", code], text=True)
    if printed != expected:
        sys.exit(f"an example printed {printed!r}, and the README says {expected!r}")
print(f"Python {sys.version.split()[0]} ran the README's examples: {len(examples)}")
