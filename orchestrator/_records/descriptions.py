"""Short descriptions of inputs and files, which a model is given in place of the data."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from orchestrator._records.text import as_json, listed
from sandbox.embedding import Exact, Mounted, cut, to_plain

_DESCRIPTION_LENGTH = 1900
_ITEMS_SHOWN = 3
_ITEM_LENGTH = 250
_NAMES_SHOWN = 40
_NAME_LENGTH = 40
_FILES_SHOWN = 50
_HOW_TO_OPEN = {
    "lua": "io.open, io.lines, require and os.listdir(folder), whose list has a / after each "
    "folder's name",
    "python": "open, pathlib, import and any library",
}


def describe_inputs(inputs: Mapping[str, Any], language: str, *, dataframes: bool) -> list[str]:
    lines = [
        cut(f"- {name}: {_described(value, language, dataframes)}", _DESCRIPTION_LENGTH)
        for name, value in inputs.items()
    ]
    heading = "These variables are set in your sandbox. Work on them with code."
    return [heading, *lines] if lines else []


def describe_files(
    files: Mapping[str, bytes] | None, mounts: Mapping[str, Mounted], language: str
) -> list[str]:
    if files is None:
        return []
    heading = (
        f"Your sandbox has a working folder, which you can use with {_HOW_TO_OPEN[language]}. The "
        "files that you make or change there are delivered along with your answer."
    )
    own = [name for name in files if name.partition("/")[0] not in mounts]
    lines = [f"- {as_json(name, 300)}: {len(files[name]):,} bytes" for name in own[:_FILES_SHOWN]]
    if len(own) > _FILES_SHOWN:
        lines.append(f"- and {len(own) - _FILES_SHOWN:,} more files")
    for name, mounted in mounts.items():
        lines.append(_mount(name, mounted, (_DESCRIPTION_LENGTH - len(heading)) // len(mounts)))
    return [f"{heading} It has been given these:", *lines] if lines else [heading]


def _mount(name: str, mounted: Mounted, length: int) -> str:
    """Give a mount's size, and as much of its outline as fits in `length`."""
    kind = "a folder that you can change" if mounted.mount.writable else "a read-only folder"
    text = f"- {as_json(name, 300)}: {kind}, with {mounted.files:,} files of {mounted.size:,} bytes"
    shown, more = [], ", and more"
    length -= len(f"{text}. It has {more}")
    for path, files in mounted.outline:
        item = as_json(path, 300) + (f" ({files:,} files)" if path.endswith("/") else "")
        if (length := length - len(f"{item}, ")) < 0:
            break
        shown.append(item)
    ending = more if len(shown) < len(mounted.outline) else ""
    return f"{text}. It has {', '.join(sorted(shown))}{ending}" if shown else text


def _described(value: Any, language: str, dataframes: bool) -> str:
    if isinstance(value, Exact):
        return _with_types(value, language, dataframes)
    if isinstance(value, str):
        lines = value.count("\n") + (not value.endswith("\n"))
        size = f"{len(value):,} characters in {lines:,} lines"
        if language == "lua" and not value.isascii():
            size += " (Lua counts the bytes of its UTF-8)"
        return f"text of {size}, which starts {as_json(value[:_ITEM_LENGTH])}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes, which start {value[:_NAME_LENGTH]!r}"
    if isinstance(value, list):
        return _list(value, dataframes)
    if isinstance(value, dict):
        return _map(value, dataframes)
    # Any other value is described as the sandbox will see it.
    plain = to_plain(value, dataframes=dataframes)
    if isinstance(plain, str | bytes | list | dict):
        return _described(plain, language, dataframes)
    return as_json(plain, _DESCRIPTION_LENGTH - _ITEM_LENGTH)


def _with_types(given: Exact, language: str, dataframes: bool) -> str:
    names = sorted(f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in given.types)
    if type(given.value) in given.types:
        return f"the object {given.value!r}, of type {listed(names)}"
    text = _described(given.value, language, dataframes)
    note = f"(it holds objects of type {listed(names)}, which are shown here as text or numbers)"
    return f"{note} {text}" if names else text


def _list(items: list[Any], dataframes: bool) -> str:
    first = [to_plain(item, dataframes=dataframes) for item in items[:_ITEMS_SHOWN]]
    text = f"a list of {len(items):,} items"
    if first and all(isinstance(item, dict) for item in first):
        text += f", which are maps with the keys {_keys(first[0])}"
    shown = ", ".join(as_json(item, _ITEM_LENGTH) for item in first)
    return f"{text}. It starts {shown}" if first else text


def _map(entries: dict[Any, Any], dataframes: bool) -> str:
    first = to_plain(dict(islice(entries.items(), _ITEMS_SHOWN)), dataframes=dataframes)
    shown = (f"{as_json(k, _NAME_LENGTH)}: {as_json(v, _ITEM_LENGTH)}" for k, v in first.items())
    text = f"a map of {len(entries):,} entries"
    return (
        f"{text}, with the keys {_keys(entries)}. It starts {', '.join(shown)}" if first else text
    )


def _keys(entries: dict[Any, Any]) -> str:
    names = [as_json(to_plain(key), _NAME_LENGTH) for key in islice(entries, _NAMES_SHOWN)]
    more = [f"and {len(entries) - _NAMES_SHOWN:,} more"] if len(entries) > _NAMES_SHOWN else []
    return cut(", ".join(names + more), 3 * _ITEM_LENGTH)
