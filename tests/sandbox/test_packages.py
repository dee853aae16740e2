from importlib.util import find_spec

import pytest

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
        assert (await box.run("'x' * 10**10")).lost == []
        kinds = "[type(each) for each in totals] == [np.int64, np.float32, np.bool_]"
        assert (await box.run(f"{kinds}, totals")).value == [True, [3, 1.0, True]]


def installed(*packages):
    for package in packages:
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")
    return list(packages)


async def test_matplotlib_pillow_and_openpyxl_write_their_files_and_no_others():
    code = """
import matplotlib.pyplot as plt, openpyxl, PIL.Image
plt.figure(figsize=(2, 1), dpi=50)
plt.plot([3, 1, 2]); plt.title('$x^2$'); plt.savefig('a.png'); plt.savefig('a.pdf')
PIL.Image.open('a.png').convert('RGB').save('a.jpg')
book = openpyxl.Workbook(); book.active.append(['pears', 4]); book.save('a.xlsx')
PIL.Image.open('a.jpg').size, list(openpyxl.load_workbook('a.xlsx').active.values)
"""
    async with Sandbox("python", allow_imports=installed("matplotlib", "openpyxl", "PIL")) as box:
        result = await box.run(code)
    assert (result.error, result.value, result.output) == (None, [[100, 50], [["pears", 4]]], "")
    assert sorted(result.files) == ["a.jpg", "a.pdf", "a.png", "a.xlsx"]


async def test_scikit_learn_and_scipy_work_also_when_asked_for_several_jobs():
    code = """
from scipy import optimize, stats
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
X, y = load_iris(return_X_y=True)
forest = RandomForestClassifier(10, n_jobs=4, random_state=0).fit(X, y)
[forest.predict(X[[0, -1]]), len(set(KMeans(3).fit_predict(X))), stats.norm.cdf(0),
 round(optimize.minimize(lambda x: (x[0] - 2) ** 2, [0]).x[0], 3)]
"""
    async with Sandbox("python", allow_imports=installed("scipy", "sklearn")) as box:
        result = await box.run(code)
    assert (result.error, result.value, result.output) == (None, [[0, 2], 3, 0.5, 2.0], "")


async def test_four_libraries_for_tables_work_together_within_the_default_memory():
    code = """
import duckdb, pandas as pd, polars as pl, pyarrow.csv
pd.DataFrame({'n': range(200_000), 'k': ['a', 'b'] * 100_000}).to_parquet('a.parquet')
pl.read_parquet('a.parquet').filter(pl.col('k') == 'b').write_csv('b.csv')
odd = pyarrow.csv.read_csv('b.csv')
duckdb.sql('select k, count(*) from odd group by k').pl().rows()
"""
    packages = installed("duckdb", "numpy", "pandas", "polars", "pyarrow")
    async with Sandbox("python", allow_imports=packages) as box:
        result = await box.run(code)
        assert (result.error, result.value) == (None, [["b", 100_000]])
        result = await box.run("pl.int_range(10**9, eager=True)")
        assert "run out of memory" in result.error.message


async def test_most_of_the_memory_limit_is_usable_and_no_more():
    async with Sandbox("python", allow_imports=PACKAGES) as box:
        assert (await box.run("import numpy; numpy.ones(28_000_000).sum()")).value == 28e6
        for count in (36_000_000, 200_000_000):
            assert (await box.run(f"import numpy; numpy.ones({count})")).error.kind == "memory"


async def test_a_package_brings_what_it_requires_and_nothing_else():
    code = """
import matplotlib.pyplot as plt, numpy, pandas, PIL.Image
from mpl_toolkits.axes_grid1 import make_axes_locatable
plt.figure().add_subplot(projection='3d').name
"""
    async with Sandbox("python", allow_imports=installed("seaborn")) as box:
        assert (await box.run(code)).value == "3d"
        # scipy is one of seaborn's extras, and matplotlib itself imports subprocess.
        for other in ("scipy", "pytest", "subprocess"):
            assert (await box.run(f"import {other}")).error.kind == "refused"


async def test_a_part_of_a_package_brings_its_requirements_and_not_its_other_parts():
    installed("sklearn")
    async with Sandbox("python", allow_imports=["sklearn.utils"]) as box:
        assert (await box.run("import joblib, numpy")).error is None
        assert (await box.run("import sklearn.svm")).error.kind == "refused"


async def test_dataframes_can_be_plotted_and_written_to_excel_with_no_other_setting():
    installed("matplotlib", "openpyxl", "pyarrow")
    code = """
import os, pandas as pd
table = pd.DataFrame({'n': [1, 2]})
table.to_excel('a.xlsx', index=False)
ax = table.plot()
pd.read_excel('a.xlsx').equals(table), dict(os.environ)
"""
    async with Sandbox("python", dataframes=True) as box:
        result = await box.run(code)
        assert (result.error, result.value, result.output) == (None, [True, {}], "")
        assert (list(result.files), len(result.images)) == (["a.xlsx"], 1)
        assert (await box.run("'x' * 10**10")).lost == []
        result = await box.run("ax")
        assert (result.error, result.output, len(result.images)) == (None, "", 1)


@pytest.mark.parametrize("use", ["to_excel('a.xlsx')", "plot()"])
async def test_the_error_for_a_package_that_pandas_lacks_names_allow_imports(use):
    installed("pyarrow")
    setup = """
import sys
class NotInstalled:
    def find_spec(name, *_):
        if name in ("matplotlib", "openpyxl", "xlsxwriter"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
sys.meta_path.insert(0, NotInstalled)
"""
    async with Sandbox("python", dataframes=True, setup=setup) as box:
        result = await box.run(f"import pandas as pd; pd.DataFrame([1]).{use}")
    assert "allow_imports" in result.error.message
