"""The changes to a writable mount, as a patch and as they are applied."""

import tempfile
from pathlib import Path

from hypothesis import strategies as st

from sandbox import Mount, Sandbox
from tests.fuzz.properties import for_all
from tests.repositories import make_tree, patched_by_git, read_tree

NAMES = st.sampled_from(["a", "b", "a b", "é", '"\\\t\n', "-- ", "dev"])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)
LINES = [b"a\n", b"b\n", b"\n", b"a\r\n", b"\r", b"-- a\n", b"\\ b\n", b"c", "\u2028\f".encode()]
TEXTS = st.lists(st.sampled_from([*LINES, b"same\n" * 7]), max_size=12).map(b"".join)
CONTENTS = TEXTS | st.binary(max_size=80) | st.just(b"often moved\n")
TREES = st.dictionaries(PATHS, CONTENTS, max_size=6).map(
    lambda tree: {
        a: data for a, data in tree.items() if not any(b.startswith(f"{a}/") for b in tree)
    }
)
REWRITE = """
import pathlib, shutil
shutil.rmtree('repo')
for name, data in tree.items():
    (path := pathlib.Path('repo', name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
"""


@for_all(TREES, TREES, st.lists(TEXTS, max_size=3), examples=50)
def git_and_apply_both_make_the_sandboxs_tree(before, after, edits):
    for name, text in zip(before, edits, strict=False):
        if not any(f"{a}/".startswith(f"{b}/") for o in after for a, b in ((name, o), (o, name))):
            after = after | {name: before[name][:9] + text + before[name][12:]}
    with tempfile.TemporaryDirectory() as scratch:
        top = make_tree(Path(scratch), before)
        with Sandbox("python", files={"repo": Mount(top, writable=True)}) as box:
            result = box.run_sync(REWRITE, inputs={"tree": after})
        assert (result.error, read_tree(top)) == (None, before)
        assert patched_by_git(top, result.changes["repo"].diff()) == after
        result.changes["repo"].apply()
        assert read_tree(top) == after
