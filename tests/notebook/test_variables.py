"""`-i`, `-o`, and what lasts from one cell to the next."""

import pytest

from tests.notebook import shared_kernel

kernel = shared_kernel.kernel


@pytest.mark.parametrize(("given", "back"), [("sales", "x"), ("{1: [sales]}", "x[1][0]")])
def test_a_frame_goes_in_and_out_as_itself_with_no_flag(kernel, given, back):
    kernel.run(f"sales = pd.DataFrame({{'n': range(300)}}); x = original = {given}")
    assert kernel.run("%%pysandbox --reset -i x -o x\npass") is None
    assert kernel.run(f"x is not original and {back}.equals(sales)") == "True"


def test_a_frame_is_not_copied_out_as_text_and_the_error_names_the_option(kernel):
    cell = "import pandas as pd\ndef twice(n): return 2 * n\nmade = pd.DataFrame({'n': range(300)})"
    told = kernel.run(f"%%pysandbox --reset --import pandas -o made\n{cell}")
    assert told.startswith("-o made: a DataFrame can be copied only with --dataframes.")
    assert kernel.run("%%pysandbox --dataframes -o made\ntwice(len(made))") == "600"
    assert kernel.printed == ""
    assert kernel.run("int(made.n.max())") == "299"


@pytest.mark.parametrize(
    "cell",
    [
        "%%lua --reset -i sales -o sales\nsales[1].n = 5",
        "%%pysandbox --reset --agent Plain -i sales -o sales\npass",
        "%%pysandbox --reset -i sales -o sales\nsales = sales.to_dict('records')",
    ],
)
def test_records_never_replace_a_frame(kernel, cell):
    kernel.run("sales = original = pd.DataFrame({'n': [1]}); Plain = agent(dataframes=False)")
    assert kernel.run(cell).startswith("-o sales: that would replace the notebook's DataFrame")
    assert kernel.run("sales is original") == "True"


@pytest.mark.parametrize("added", ["", "--import matplotlib"])
def test_functions_and_imports_last_when_an_input_is_given_again_after_a_wait(kernel, added):
    kernel.run("sales = pd.DataFrame({'n': [1, 3]})")
    kernel.run(
        "%%pysandbox --reset -i sales\nimport math\ndef root(): return math.sqrt(sales.n.sum())"
    )
    kernel.wait_until_idle()
    kernel.run("sales = pd.DataFrame({'n': [9]})")
    assert (kernel.run(f"%%pysandbox -i sales {added}\nroot()"), kernel.printed) == ("3.0", "")


def test_sandboxes_chats_and_options_outlast_a_reload_of_the_extension(kernel):
    kernel.run("A = agent(lambda request: str(len(request.messages)))")
    for cell in ("%%lua --reset\nx = 1", "%%pysandbox --reset --import numpy\nx = 2"):
        kernel.run(cell)
    assert kernel.run("%%agent A --reset\nhi") == "'1'"
    kernel.run("%reload_ext orchestrator")
    cells = ["%%lua\nx", "%%pysandbox\nimport numpy\nx", "%%agent A\nhi"]
    assert [kernel.run(cell) for cell in cells] == ["1", "2", "'3'"]


@pytest.mark.parametrize(
    ("magic", "spin", "before"),
    [
        ("%%lua", "while true do end", "this cell"),
        ("%%pysandbox", "while True: pass", "this cell"),
        ("%%agent A", "while true do end", "the agent's last snippet"),
    ],
)
def test_stopping_a_cell_says_that_its_variables_are_undone(kernel, magic, spin, before):
    kernel.run("A = agent(lambda request: code(request.task))")
    kernel.run(f"{magic} --reset\nx = 1\nfinish(0)")
    request = kernel.start(f"{magic}\nx = 2\nprint('on')\n{spin}")
    kernel.wait_for(request, lambda content: "text" in content)
    kernel.manager.interrupt_kernel()
    kernel.finish(request)
    undone = f"Interrupted. The sandbox's variables are back as they were before {before}."
    assert kernel.result == undone
    assert kernel.run(f"{magic}\nfinish(x)") == "1"


@pytest.mark.parametrize(
    ("magic", "code", "cause"),
    [
        ("%%pysandbox", "b = object()", "type object"),
        ("%%pysandbox", "b = {'deep': [[1, lambda: 1]]}", "type function"),
        ("%%pysandbox", "b = {(1, 2): 3}", "key of type tuple"),
        ("%%pysandbox", "b = [finish]", "type Function"),
        ("%%pysandbox", "b = []; b.append(b)", "cycle"),
        ("%%pysandbox", "B = 1", "no such variable. Did you mean 'B'?"),
        ("%%pysandbox --import pandas", "import pandas; b = [pandas.DataFrame()]", "--dataframes"),
        (
            "%%pysandbox --import pandas",
            "import pandas; b = pandas.Series(1, [object()])",
            "object",
        ),
        ("%%pysandbox --dataframes", "import pandas; b = pandas.Series([[object()]])", "object"),
        ("%%pysandbox --dataframes", "import pandas; b = pandas.Series(1, [object()])", "object"),
        ("%%pysandbox --dataframes", "import pandas; b = pandas.Series(1, name=len)", "builtin"),
        ("%%pysandbox --dataframes", "import numpy; b = numpy.array([finish])", "Function"),
        ("%%lua", "b = {deep = {1, function() end}}", "a function is not plain data"),
        ("%%lua", "b = {[{}] = 1}", "a table used as a key"),
        ("%%lua", "b = coroutine.create(print)", "a coroutine"),
        ("%%lua", "b = {finish}", "finish is not plain data"),
    ],
)
def test_what_is_not_data_is_an_error_and_no_variable_is_assigned(kernel, magic, code, cause):
    kernel.run("a = b = 'mine'")
    told = kernel.run(f"{magic} --reset -o a,b\na = 1\n{code}")
    assert told.startswith("-o b: ") and cause in told and "\n" not in told
    assert kernel.run("a, b") == "('mine', 'mine')"


@pytest.mark.parametrize(("magic", "failure"), [("%%lua", "error()"), ("%%pysandbox", "1 / 0")])
def test_a_cell_that_fails_assigns_nothing(kernel, magic, failure):
    kernel.run("a = 'mine'")
    assert kernel.run(f"{magic} --reset -o a\na = 1\n{failure}").startswith("runtime: ")
    assert kernel.run("a") == "'mine'"


@pytest.mark.parametrize("magic", ["%%lua", "%%pysandbox"])
def test_a_variable_may_have_the_name_of_a_built_in(kernel, magic):
    kernel.run(f"{magic} --reset -o finish,show\nfinish = 3\nshow = 4")
    assert kernel.run("finish, show") == "(3, 4)"


def test_a_cells_own_value_may_still_be_a_repr(kernel):
    assert kernel.run("%%pysandbox --reset\n[len]") == "['<built-in function len>']"


@pytest.mark.parametrize(
    "code", ["local n = n + 1", "local m <const>, n = 1, 2", "local function n() end"]
)
def test_a_lua_local_says_why_it_cannot_be_seen_even_if_it_hides_a_global(kernel, code):
    kernel.run("n = 1")
    assert "this cell declares it `local`" in kernel.run(f"%%lua --reset -i n -o n\n{code}")


def test_a_local_in_a_block_a_comment_or_a_string_hides_nothing(kernel):
    kernel.run("%%lua --reset\nn = 7")
    code = "local function f() if n then end local n = 1 end -- local n\ns = 'local n'"
    assert kernel.run(f"%%lua -o n\n{code}") is None
    assert kernel.run("n") == "7"


def test_frames_and_series_go_in_and_come_out_as_themselves(kernel):
    kernel.run("f = pd.DataFrame({'k': pd.Categorical(list('aab')), 'n': [1, 2, 4]}); s = f.n")
    kernel.run("%%pysandbox --reset --dataframes -i f,s -o g,t\ng = f[s > 1]\nt = {'s': s * 2}")
    assert kernel.run("g.equals(f[s > 1]), t['s'].equals(s * 2)") == "(True, True)"


@pytest.mark.parametrize(
    "change",
    ["--agent Importer", "--agent Roomy", "--agent Helped", "--dataframes", "--sandbox-memory 300"],
)
def test_variables_and_functions_last_across_a_change_of_settings(kernel, change):
    kernel.run(
        "calls = []\ndef price(): calls.append(1); return 5\nShop = agent(tools=[price])\n"
        "Importer, Roomy = agent(allow_imports=['numpy']), agent(sandbox_memory=2**29)\n"
        "Helped = agent(setup='def helper(): return 1')"
    )
    first = "import math\nx = price()\nlong = list(range(10_000))\ndef f(): return x + len(long)"
    kernel.run(f"%%pysandbox --reset --agent Shop\n{first}\nprint('once')")
    assert kernel.run(f"%%pysandbox {change}\ndef g(): return math.floor(f())\nx") == "5"
    assert kernel.printed == ""
    assert kernel.run("%%pysandbox\ng()") == "10005"
    assert kernel.printed == ""
    assert kernel.run("calls") == "[1]"


def test_luas_functions_and_additions_to_its_library_last_too(kernel):
    kernel.run("%%lua --reset\nstring.twice = function(s) return s .. s end; x = 'a'")
    kernel.run("%%lua -o x\nlocal n = 2; function f() return n end")
    assert kernel.run("%%lua --sandbox-memory 100\nx:twice() .. f()") == "'aa2'"


def test_what_a_cell_has_imported_set_up_or_made_lasts_into_a_cell_with_no_options(kernel):
    kernel.run("Helped = agent(setup='def helper(): return 1', allow_imports=['numpy'])")
    code = "import numpy as np, pandas as pd\nframe = pd.DataFrame({'n': [helper()]})"
    kernel.run(f"%%pysandbox --reset --agent Helped --dataframes\n{code}")
    assert kernel.run("%%pysandbox\nint(np.sum(frame.n)) + helper()") == "2"
    assert "cannot be imported" in kernel.run("%%pysandbox --reset\nimport numpy")


@pytest.mark.parametrize(
    ("module", "option"), [("pandas", "--dataframes"), ("matplotlib.pyplot", "--import matplotlib")]
)
def test_a_refused_import_names_its_option_and_adding_that_loses_nothing(kernel, module, option):
    kernel.run("%%pysandbox --reset\ndef f(): return 1")
    assert f"add {option} to the cell's first line" in kernel.run(f"%%pysandbox\nimport {module}")
    assert kernel.run(f"%%pysandbox {option}\nimport {module}\nf()") == "1"
    assert kernel.printed == ""


def test_what_cannot_last_is_named_once_in_the_cell_that_changes_the_settings(kernel):
    kernel.run("%%pysandbox --reset\nx = 1\ndef f(): yield\ng, h = f(), f()")
    assert kernel.run("%%pysandbox --sandbox-memory 300\nx") == "1"
    lost = "Lost in the change of settings, so define them again: g, h.\n"
    assert kernel.text_on("stderr") == lost
    assert (kernel.run("%%pysandbox\nx"), kernel.printed) == ("1", "")


def test_a_loss_is_named_in_the_cell_that_is_killed_and_not_again(kernel):
    kernel.run("%%pysandbox --reset\nx = 1\ndef f(): yield\ng = f()")
    assert "define them again: g." in kernel.run("%%pysandbox --timeout 0.2\nwhile True: pass")
    assert (kernel.run("%%pysandbox\nx"), kernel.printed) == ("1", "")


def test_code_that_ran_confined_is_not_run_without_confinement(kernel):
    kernel.run("Open = agent(isolation='process')")
    kernel.run("%%lua --reset\nx = 1; function f() end")
    assert kernel.run("%%lua --agent Open\nx") == "1"
    assert kernel.text_on("stderr").endswith("define them again: f.\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--import json.nothing", "--import names 'json.nothing', which cannot be imported"),
        ("--reset --import json.nothing", "--import names 'json.nothing'"),
        ("--reset -i nothing", "-i nothing: "),
        ("--sandbox-memory 1", "--sandbox-memory: "),
        ("--agent Broken", "setup failed"),
    ],
)
def test_settings_that_do_not_work_lose_nothing(kernel, options, message):
    kernel.run("Broken = agent(setup='1 / 0')")
    kernel.run("%%pysandbox --reset\nlong = 'a' * 1_500_000\ndef f(): return len(long)")
    assert message in kernel.run(f"%%pysandbox {options}\n1")
    assert (kernel.run("%%pysandbox\nf()"), kernel.printed) == ("1500000", "")


def test_an_agents_variables_last_through_new_settings_and_are_named_at_a_new_language(kernel):
    kernel.run("run = lambda request: code(request.task)\nA = agent(run, language='python')")
    kernel.run("%%agent A --reset\nx = 2\ndef f(): return x\nfinish(0)")
    assert kernel.run("%%agent A --import numpy\nfinish(f())") == "2"
    kernel.run("A = agent(run, language='lua')")
    assert kernel.run("%%agent A\nfinish(x == nil)") == "True"
    assert (
        kernel.text_on("stderr") == "Lost in the change of settings, so define them again: f, x.\n"
    )


def test_a_module_that_is_taken_off_an_agents_list_is_refused(kernel):
    kernel.run("tries = [code('import socket; finish(1)'), 'Refused.']")
    kernel.run("A = agent(tries[0], language='python', allow_imports=['socket'])")
    assert kernel.run("%%agent A --reset\ngo") == "1"
    kernel.run("A = agent(*tries, language='python')")
    assert kernel.run("%%agent A\ngo") == "'Refused.'"
    assert "add --import socket to the cell's first line" in kernel.text_on("stderr")
