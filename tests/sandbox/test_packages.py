from sandbox import Sandbox

PACKAGES = ["numpy", "pandas"]


async def test_numpy_and_pandas_work_with_the_parts_that_they_load_late():
    code = """
import io, numpy as np, pandas as pd
df = pd.read_csv(io.StringIO('n,k,t\\n1,a,2024-01-01\\n2,a,2024-02-01'), parse_dates=['t'])
df.info()
[df.groupby('k').n.sum().to_dict(), df.to_html()[:6], str(df.t.dt.tz_localize('Asia/Tokyo')[0]),
 np.linalg.inv(np.eye(200) @ np.eye(200)).sum(), np.fft.fft([1, 2]).real]
"""
    async with Sandbox("python", allow_imports=PACKAGES) as box:
        result = await box.run(code)
    assert result.value == [{"a": 3}, "<table", "2024-01-01 00:00:00+09:00", 200.0, [3.0, -1.0]]
    assert "2 entries" in result.output


async def test_they_cannot_reach_the_users_files(tmp_path):
    (tmp_path / "in.csv").write_text("n\n1")
    async with Sandbox("python", allow_imports=PACKAGES) as box:
        for use in (
            "pd.read_csv(f'{folder}/in.csv')",
            "pd.DataFrame().to_csv(f'{folder}/out.csv')",
        ):
            result = await box.run(f"import pandas as pd; {use}", inputs={"folder": tmp_path})
            assert result.error.message.startswith("PermissionError")
    assert [file.name for file in tmp_path.iterdir()] == ["in.csv"]


async def test_each_sandbox_has_its_own_numpy_seed():
    draws = set()
    for _ in range(3):
        async with Sandbox("python", allow_imports=PACKAGES) as box:
            draws.add((await box.run("import numpy; numpy.random.rand()")).value)
    assert len(draws) == 3


async def test_a_sandbox_without_packages_gets_no_files_from_one_that_has_them():
    code = "import os; os.close(os.open(os.__file__, os.O_RDONLY))"
    async with (
        Sandbox("python", allow_imports=["os", "numpy"]) as granted,
        Sandbox("python", allow_imports=["os"]) as other,
    ):
        assert (await granted.run(code)).error is None
        assert (await other.run(code)).error.message.startswith("PermissionError")


async def test_numpy_scalars_inside_plain_data_are_restored_as_they_were():
    async with Sandbox("python", allow_imports=PACKAGES) as box:
        await box.run("import numpy as np; totals = [np.arange(3).sum(), np.float32(1), np.True_]")
        assert (await box.run("'x' * 10**10")).lost == ["np"]
        assert (await box.run("repr(totals)")).value == "[np.int64(3), np.float32(1.0), np.True_]"
