"""Writes changes to files as a patch in git's format."""

import base64
import hashlib
import re
import stat
import string
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sandbox._host.files.line_edits import Edit, edits_between
from sandbox._host.files.originals import Original

_CONTEXT = 3
_BYTES_PER_LINE = 52
_LINE_LENGTHS = string.ascii_uppercase + string.ascii_lowercase
_NEEDS_ESCAPING = re.compile(r'[\x00-\x1f\x7f"\\]')
_NO_NEWLINE = "\n\\ No newline at end of file\n"


class Change(NamedTuple):
    original: Original | None
    """It is `None` for a new file."""
    before: bytes | None
    """The original's bytes, if they are known."""
    after: bytes | None
    """It is `None` for a file that was removed."""
    is_executable: bool = False
    """Whether a new file is. Any other keeps its mode."""


def renames_in(changes: Mapping[str, Change]) -> dict[str, str]:
    """Map each new file to a removed one that had the same bytes."""
    removed, renames = defaultdict[bytes, list[str]](list), {}
    for path, (original, _, after, _) in changes.items():
        if original and after is None and original.size and stat.S_ISREG(original.mode):
            removed[original.digest].append(path)
    for path, (original, _, after, _) in changes.items() if removed else ():
        if not original and (same := removed.get(hashlib.sha256(after or b"").digest())):
            renames[path] = same.pop()
    return renames


def patch_of(changes: Mapping[str, Change]) -> str:
    renames = renames_in(changes)
    renamed_away, removals, others = set(renames.values()), list[str](), list[str]()
    for path, (original, before, after, is_executable) in changes.items():
        mode = _git_mode(original.mode if original else stat.S_IXUSR * is_executable)
        if old := renames.get(path):
            others.append(f"{_heading(old, path)}similarity index 100%\n")
            others.append(f"rename from {_quoted(old)}\nrename to {_quoted(path)}\n")
        elif after is None:
            removals += () if path in renamed_away else _file(path, mode, before, None)
        elif original and stat.S_ISLNK(original.mode):  # a file has taken the place of a link
            removals += _file(path, mode, before, None)
            others += _file(path, _git_mode(stat.S_IFREG), None, after)
        else:
            others += _file(path, mode, before, after)
    return "".join(removals + others)  # a new file may need the name of a removed one


def _file(path: str, mode: str, before: bytes | None, after: bytes | None) -> Iterator[str]:
    yield _heading(path, path)
    if is_whole := before is None or after is None:
        yield f"{'new' if before is None else 'deleted'} file mode {mode}\n"
    yield f"index {_blob_id(before)}..{_blob_id(after)}{'' if is_whole else f' {mode}'}\n"
    old, new = _lines(before or b""), _lines(after or b"")
    if old is None or new is None:
        yield f"GIT binary patch\n{_literal(after or b'')}{_literal(before or b'')}"
    elif old or new:
        yield f"--- {'/dev/null' if before is None else _quoted(f'a/{path}')}\n"
        yield f"+++ {'/dev/null' if after is None else _quoted(f'b/{path}')}\n"
        yield from _hunks(old, new)


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    groups: list[list[Edit]] = []
    for edit in edits_between(old, new):
        if groups and edit.old.start - groups[-1][-1].old.stop <= 2 * _CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    for group in groups:
        start = at = max(group[0].old.start - _CONTEXT, 0)
        lines = []
        for edit in group:
            lines += [f" {line}" for line in old[at : edit.old.start]]
            lines += [f"-{line}" for line in old[edit.old]] + [f"+{line}" for line in new[edit.new]]
            at = edit.old.stop
        lines += [f" {line}" for line in old[at : at + _CONTEXT]]
        new_start = start + group[0].new.start - group[0].old.start
        yield f"@@ -{_range(start, lines, '+')} +{_range(new_start, lines, '-')} @@\n"
        yield from (line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)


def _range(start: int, lines: list[str], other_side: str) -> str:
    count = sum(not line.startswith(other_side) for line in lines)
    return f"{start + bool(count)},{count}"


def _lines(data: bytes) -> list[str] | None:
    """Split UTF-8 text at line feeds alone, as git does. Any other data gives `None`."""
    try:
        return None if b"\0" in data else re.findall(r"[^\n]*\n|[^\n]+", data.decode())
    except UnicodeDecodeError:
        return None


def _literal(data: bytes) -> str:
    packed, lines = zlib.compress(data), [f"literal {len(data)}"]
    for start in range(0, len(packed), _BYTES_PER_LINE):
        piece = packed[start : start + _BYTES_PER_LINE]
        lines.append(_LINE_LENGTHS[len(piece) - 1] + base64.b85encode(piece, pad=True).decode())
    return "\n".join([*lines, "", ""])


def _heading(old: str, new: str) -> str:
    return f"diff --git {_quoted(f'a/{old}')} {_quoted(f'b/{new}')}\n"


def _quoted(path: str) -> str:
    escaped = _NEEDS_ESCAPING.sub(lambda match: f"\\{ord(match[0]):03o}", path)
    return f'"{escaped}"' if escaped != path or " " in path else path


def _blob_id(data: bytes | None) -> str:
    if data is None:
        return "0" * 40
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def _git_mode(mode: int) -> str:
    return "120000" if stat.S_ISLNK(mode) else "100755" if mode & stat.S_IXUSR else "100644"
