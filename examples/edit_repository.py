"""A coder renames a flag in a mounted repository, and the program prints and applies the patch.

Give a model as the argument, such as openai:gpt-5.4, to run it live. Without one the reply is
scripted. The repository is a temporary one.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from orchestrator import Agent, Mount, Orchestrator
from orchestrator.testing import ScriptedModel, code


class Coder(Agent):
    """You make small, exact changes to the repository in `repo`."""


SHOP = {
    "settings.py": "DRY_RUN = False\n",
    "orders.py": "import settings\n\n\ndef is_charged():\n    return not settings.DRY_RUN\n",
    ".env": "PAYMENT_KEY=not-for-the-model\n",
}
CODER_CODE = """
from pathlib import Path

changed = [path for path in Path("repo").rglob("*.py") if "DRY_RUN" in path.read_text()]
for path in changed:
    path.write_text(path.read_text().replace("DRY_RUN", "PREVIEW"))
finish(f"Renamed the flag in {len(changed)} files.")
"""


async def main(shop, model=None):
    if not model:
        print("No model was given, so the reply is scripted.\n")
    for name, text in SHOP.items():
        (shop / name).write_text(text)

    async with Orchestrator() as orc:
        outcome = await orc.execute(
            Coder,
            "Rename the flag DRY_RUN to PREVIEW.",
            model=model or ScriptedModel(code(CODER_CODE)),
            language="python",
            files={"repo": Mount(shop, writable=True, exclude=[".git", ".env"])},
        )

    print(outcome.unwrap())
    changes = outcome.changes["repo"]
    print(changes.diff())
    print("Before apply:", (shop / "settings.py").read_text(), end="")
    changes.apply()
    print("After apply:", (shop / "settings.py").read_text(), end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder), *sys.argv[1:]))
