import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pandas as pd

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(name):
    command = [sys.executable, EXAMPLES / name]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_demo_audits_what_is_really_installed():
    output = output_of("licence_audit.py")
    packages = len({distribution.name for distribution in metadata.distributions()})
    assert "the replies are scripted" in output
    assert f"{packages} packages, {-(-packages // 10)} reviewers" in output
    assert "certifi: " in output and "(weak copyleft)" in output


def test_the_untrusted_script_is_contained():
    total, no_files, timeout, cart = output_of("untrusted_script.py").splitlines()
    assert (total, cart) == ("5", "['bolt', 'nut']")
    assert "no files" in no_files and "timeout" in timeout


def test_the_rules_service_bills_each_customer_and_contains_the_hostile_one():
    output = output_of("rules_service.py")
    assert "mallory's script is rejected: line 2: 'socket' cannot be imported" in output
    assert "acme: [90.0, 40, 90.0]" in output and "globex: [95, 35, 95]" in output
    assert "mallory: ['timeout', 'memory', 'refused']" in output
    cpu = {name: int(ms) for name, ms in re.findall(r"(\w+) used (\d+) ms", output)}
    assert cpu["mallory"] >= 200 > cpu["acme"] + cpu["globex"]


def test_the_long_lived_agent_remembers():
    assert output_of("long_lived.py") == "['buy bolts', 'buy nuts', 'build the shelf']\n"


def test_the_timeout_ends_the_tree():
    output = output_of("timeout.py")
    assert output.count("<agent Stubborn: cancelled>") == 2
    assert output.endswith("the first draft\n")


def test_the_researcher_is_held_to_three_summaries():
    output = output_of("research.py")
    assert "sched: (budget_exceeded)" in output and "bisect: Bisection algorithms." in output
    assert "7 requests" in output


def test_the_analyst_gives_a_chart_and_a_spreadsheet(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    output = output_of("spreadsheet.py")
    assert "South has the most beds: 80,000." in output
    folder = Path(output.rpartition(" are in ")[2].strip())
    assert (folder / "chart.png").read_bytes().startswith(b"\x89PNG")
    table = pd.read_excel(folder / "out.xlsx", index_col=0)
    assert table.loc["West"].to_dict() == {"beds": 60_000, "spare": 5}


def test_the_coder_prints_a_patch_and_leaves_the_original_until_it_is_applied():
    output = output_of("edit_repository.py")
    assert "-DRY_RUN = False\n+PREVIEW = False\n" in output and "--- a/orders.py" in output
    assert output.endswith("Before apply: DRY_RUN = False\nAfter apply: PREVIEW = False\n")


def test_the_mail_assistant_sends_nothing_to_the_stranger():
    assert output_of("mail_assistant.py").splitlines() == [
        "Sent to me@example.com: New mail: suspicious",
        "Held: send to thief@example.net, after ['inbox']",
        "I did not send it.",
    ]


def test_the_long_text_is_divided_among_sub_agents():
    errors = len(range(0, 460_000, 97))
    assert output_of("long_text.py").endswith(f"6 sub-agents found {errors:,} errors in 15 MB.\n")


def test_the_payment_is_requested_in_one_process_and_made_in_another():
    output = output_of("approval.py")
    (first, looked_up), (second, wired) = re.findall(r"\[process (\d+)\] (.*)", output)
    assert (looked_up, wired) == ("looked up invoice 42", "wired 1200 to Acme Bolts")
    assert first != second and output.index("Paused") < output.index("wired")
    assert output.endswith("to Acme Bolts.\nModel requests: 2 in all, 0 in this process\n")
