"""An analyst gets a DataFrame and two files, and gives back a chart and a spreadsheet.

It needs the `data` extra, matplotlib and openpyxl. Give a model as the argument, such as
openai:gpt-5.4, to run it live. Without one the reply is scripted.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import pandas as pd

from orchestrator import Agent, Orchestrator
from orchestrator.testing import ScriptedModel, code


class Analyst(Agent):
    """You analyse a hospital's data."""


ANALYST_CODE = """
import matplotlib.pyplot as plt
import pandas as pd

table = visits.groupby("ward", observed=True)["beds"].sum().to_frame()
table["spare"] = pd.read_csv("extra.csv")["n"].sum()
table.plot.bar(title=open("notes.txt").read())
plt.show()
table.to_excel("out.xlsx")
finish(f"{table['beds'].idxmax()} has the most beds: {table['beds'].max():,}.")
"""


async def main(model=None):
    if not model:
        print("No model was given, so the reply is scripted.\n")
    wards = pd.Categorical(["East", "North", "South", "West"] * 20_000)
    visits = pd.DataFrame({"ward": wards, "beds": [1, 2, 4, 3] * 20_000})  # made-up figures
    folder = Path(tempfile.mkdtemp(prefix="spreadsheet-"))
    (folder / "notes.txt").write_text("Beds by ward")

    async with Orchestrator() as orc:
        outcome = await orc.execute(
            Analyst,
            "Chart the beds by ward, and give me the table in Excel as out.xlsx.",
            model=model or ScriptedModel(code(ANALYST_CODE)),
            language="python",
            dataframes=True,
            allow_imports=["matplotlib", "openpyxl"],
            inputs={"visits": visits},
            files={"extra.csv": b"n\n5\n", "notes.txt": folder / "notes.txt"},
        )

    print(outcome.unwrap())
    (folder / "chart.png").write_bytes(outcome.images[0].data)
    (folder / "out.xlsx").write_bytes(outcome.files["out.xlsx"])
    print(f"chart.png and out.xlsx are in {folder}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
