"""The command's data: it reads `--input`, `--file` and mounts, and writes `--out` and `--diff`."""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from orchestrator._api.new_files import name_of, write_new
from orchestrator._cli.options import TurnOptions
from orchestrator._display.media import file_name
from orchestrator._display.text import write
from orchestrator._records.bounds import MAX_INPUT_FILE_SIZE
from orchestrator._records.errors import ConfigError
from orchestrator._records.outcome import Outcome
from sandbox import Mount, SandboxError


class TurnData:
    def __init__(self, options: TurnOptions) -> None:
        self._options = options
        self._written: dict[str, Path] = {}
        """Where each file has been written. A chat's later turn replaces its own earlier files."""

    def keywords(self) -> dict[str, Any]:
        """Return the `inputs` and `files` of a start. Any mistake is found before the run."""
        options, keywords = self._options, dict[str, Any]()
        if options.inputs:
            keywords["inputs"] = _without_repeats([*map(_input, options.inputs)], "--input names")
        named = [*((name_of(path), path) for path in options.files), *self.named_mounts()]
        if named or options.out:
            what = "--file would give" if len(named) == len(options.files) else "--mount would give"
            keywords["files"] = _without_repeats(named, f"{what} the folder")
        if options.diff and len(options.writable_mounts) != 1:
            raise ConfigError("--diff needs one --mount-writable, since a patch is for one folder")
        if options.exclude and len(named) == len(options.files):
            raise ConfigError("--exclude is only for --mount and --mount-writable")
        if options.out:
            _check_folder(options.out)
        return keywords

    def named_mounts(self) -> list[tuple[str, Mount]]:
        options = self._options
        try:
            return [
                (name_of(path), Mount(path, writable=writable, exclude=options.exclude))
                for paths, writable in ((options.mounts, False), (options.writable_mounts, True))
                for path in paths
            ]
        except ValueError as error:
            raise ConfigError(f"--{error}") from None

    def patch(self, outcome: Outcome) -> str | None:
        """Return what `--diff` asks for, if it was given."""
        patches = (each.diff() for each in outcome.changes.values())
        try:
            return "".join(patches) if self._options.diff else None
        except SandboxError as error:
            raise ConfigError(str(error)) from None

    def save(self, outcome: Outcome) -> bool:
        """Write a turn's files and images to the `--out` folder. Say whether all were written."""
        images = {
            file_name(each, number): each.data for number, each in enumerate(outcome.media, 1)
        }
        if not (out := self._options.out):
            patched = outcome.changes if self._options.diff else {}
            if made := len(images) + sum(n.split("/")[0] not in patched for n in outcome.files):
                write(f"Files made: {made:,}. Add --out FOLDER to keep them.", sys.stderr)
            return True
        saved = [self._save(out, *file, replacing=True) for file in outcome.files.items()]
        return all(saved + [self._save(out, *image, replacing=False) for image in images.items()])

    def _save(self, out: Path, name: str, data: bytes, *, replacing: bool) -> bool:
        try:
            if replacing and name in self._written:
                self._written[name].write_bytes(data)
            else:
                self._written[name] = write_new(out, name, data)
        except OSError as error:
            write(f"error: cannot write {name} in {out}: {error.strerror}", sys.stderr)
            return False
        write(f"Wrote {self._written[name]}", sys.stderr)
        return True


def _input(option: str) -> tuple[str, Any]:
    name, equals, file = option.partition("=")
    if not (name and equals and file):
        raise ConfigError(f"write --input as NAME=FILE, such as rows=rows.json, and not {option}")
    path = Path(file).expanduser()
    try:
        if path.stat().st_size > MAX_INPUT_FILE_SIZE:
            raise OSError(0, f"it is larger than the limit of {MAX_INPUT_FILE_SIZE >> 20} MB")
        if path.suffix.lower() == ".json":
            return name, json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8, or use --file") from None
    except (ValueError, RecursionError, ConfigError) as error:
        raise ConfigError(f"{path} cannot be read as JSON: {error}") from None
    if "\0" in text:
        raise ConfigError(
            f"{path} holds NUL bytes, as UTF-16 does: save it as UTF-8, or use --file"
        )
    return name, text


def _without_repeats(pairs: list[tuple[str, Any]], what: str = "an object has") -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ConfigError(f"{what} {name!r} twice")
    return found


def _check_folder(folder: Path) -> None:
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ConfigError(f"cannot write to the folder {folder}")
