import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from orchestrator._cli.main import app


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def evaluate(script, *options):
        (tmp_path / "script.py").write_text(script)
        arguments = ["eval", "script.py", "--quiet", *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return evaluate


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_input_is_read_as_people_save_it(evaluate, tmp_path, encoding):
    (tmp_path / "Rows.JSON").write_text('[{"name": "Zoë"}]\r\n', encoding=encoding)
    assert json.loads(evaluate("rows", "--input", "rows=Rows.JSON").stdout) == [{"name": "Zoë"}]


def test_a_text_input_loses_its_mark_and_its_carriage_returns(evaluate, tmp_path):
    (tmp_path / "a=b.txt").write_bytes("\ufeffé\r\nb".encode())
    assert json.loads(evaluate("[text]", "--input", "text=a=b.txt").stdout) == ["é\nb"]


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("x.json", b"", "write --input as NAME=FILE"),
        ("x=missing.txt", b"", "cannot read missing.txt"),
        ("x=x.json", b'{"a": 1,\n"a": 2}', "an object has 'a' twice"),
        ("x=x.json", b"[1]\n[2]", "line 2"),
        ("x=x.txt", "é".encode("cp1252"), "not UTF-8"),
        ("x=x.txt", "ab".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(evaluate, tmp_path, option, content, message):
    for name in ("x.json", "x.txt"):
        (tmp_path / name).write_bytes(content)
    result = evaluate("1", "--input", option)
    assert result.exit_code == 2 and message in result.stderr


COPY = "with open('a.txt', 'w') as f: f.write(open('data/b.txt').read())"


def test_files_go_in_and_come_out_and_none_is_replaced(evaluate, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/b.txt").write_text("new")
    (tmp_path / "a.txt").write_text("old")
    result = evaluate(COPY, "--file", "data/", "--file", "a.txt", "--out", ".")
    assert (result.exit_code, result.stderr) == (0, "Wrote a-2.txt\n")
    assert [(tmp_path / name).read_text() for name in ("a.txt", "a-2.txt")] == ["old", "new"]
    assert "Add --out FOLDER" in evaluate(COPY, "--file", "data").stderr


def test_a_link_in_the_out_folder_is_not_followed(evaluate, tmp_path):
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path / "elsewhere")
    result = evaluate("import os; os.mkdir('link'); open('link/a', 'w').close()", "--out", "out")
    assert result.exit_code == 2 and "a link would lead out" in result.stderr
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_two_files_of_one_name_are_refused(evaluate):
    assert "'a.txt' twice" in evaluate("1", "--file", "a.txt", "--file", "b/a.txt").stderr


TABLE = """
import pandas as pd
from orchestrator import Agent

class Table(Agent):
    "Gives a table."
    def handle(self, task):
        return pd.DataFrame({"n": range(100)})
"""


def test_a_dataframe_is_printed_with_all_its_rows(evaluate, tmp_path):
    (tmp_path / "tables.py").write_text(TABLE)
    result = CliRunner().invoke(app, ["run", "tables.py:Table", "go", "--quiet"])
    assert json.loads(result.stdout) == [{"n": n} for n in range(100)]


def test_the_diff_alone_is_on_standard_output_and_git_applies_it(evaluate, tmp_path):
    (shop := tmp_path / "shop").mkdir()
    (shop / "a.txt").write_bytes(b"one\r\n\x1b[0m")
    (shop / ".env").write_text("KEY=1")
    script = (
        "import os\nopen('shop/a.txt', 'ab').write(b'two')\nprint('--- a/x')\nos.listdir('shop')"
    )
    result = evaluate(script, "--mount-writable", "shop", "--exclude", ".env", "--diff")
    assert "--- a/x" in result.stderr and '["a.txt"]' in result.stderr
    assert (shop / "a.txt").read_bytes() == b"one\r\n\x1b[0m"
    subprocess.run(["git", "apply"], input=result.stdout_bytes, cwd=shop, check=True)
    assert (shop / "a.txt").read_bytes() == b"one\r\n\x1b[0mtwo"


def test_a_mount_is_read_only_and_has_no_diff(evaluate, tmp_path):
    (tmp_path / "lake").mkdir()
    (tmp_path / "lake" / "n").write_text("1")
    assert evaluate("open('lake/n').read()", "--mount", "lake").stdout == "1\n"
    assert evaluate("open('lake/n', 'w')", "--mount", "lake").exit_code == 1
    assert "needs one --mount-writable" in evaluate("1", "--mount", "lake", "--diff").stderr


def test_a_time_zone_is_set_by_its_name(evaluate):
    script = "import time; time.strftime('%z')"
    assert "+0900" in evaluate(script, "--timezone", "Asia/Tokyo").stdout
    refused = evaluate(script, "--timezone", "Tokyo")
    assert refused.exit_code == 2 and "Did you mean 'Asia/Tokyo'" in refused.stderr
