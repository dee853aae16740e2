"""Names the option of a magic that would have let a snippet succeed."""

import re

from orchestrator._records.trace import Node

_REFUSED_IMPORT = re.compile(
    r"'(\w{1,100}(?:\.\w{1,100}){0,10})' cannot be imported in the sandbox"
)
_WITH_DATAFRAMES = ("numpy", "pandas", "pyarrow")
_NO_FOLDER = re.compile("has no files;|There are no files here")
_MISSING_FILE = re.compile("FileNotFoundError|No such file or directory|No files found")
FOR_A_LIBRARY = " The host can give it a working folder with files=."
"""The end of an error's message, which is of no use in a cell."""


def advice_on(snippet: Node) -> str | None:
    error, message = snippet.error, snippet.result
    failed_calls = (call for call in snippet.children if call.error)
    if error == "runtime" and any(call.result in message for call in failed_calls):
        return None  # it is a tool's error, which no option of the sandbox changes
    if error == "refused" and (refused := _REFUSED_IMPORT.search(message)):
        package = refused[1].partition(".")[0]
        option = "--dataframes" if package in _WITH_DATAFRAMES else f"--import {package}"
        return f"To allow {package}, add {option} to the cell's first line."
    if error == "memory":
        return "To give the sandbox more memory, add an option such as --sandbox-memory 1024."
    if error == "timeout" and "past its timeout" in message:
        return "To give it more seconds, add an option such as --timeout 600."
    if error in ("refused", "runtime") and _NO_FOLDER.search(message):
        return "Add --file PATH to copy a file in, or --out FOLDER to save those that it writes."
    if error == "runtime" and _MISSING_FILE.search(message):
        return "The sandbox has a folder of its own. To copy a file into it, add --file PATH."
    return None
