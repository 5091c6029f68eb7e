"""Install the package as a user would, from a wheel and from git, and try it outside the checkout.

It checks the last commit. The new environment first gets torch and NumPy, which must survive.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BOOK_TOOLS = {"jupyter-book", "jupyterlab", "sphinx", "nbval", "ipywidgets", "ipython", "pytest"}
WHOLE = """
import pathlib, sys, chanattn_mini as ca
folder = pathlib.Path(ca.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists(), folder
from chanattn_mini.experiments.claims import judge
assert judge()
"""


def check(folder: Path) -> None:
    """Do it all inside ``folder``."""
    venv.create(folder / "env", with_pip=True)
    python = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(*arguments: str) -> str:
        options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run([python, *arguments], check=True, **options).stdout

    def installed() -> dict[str, str]:
        lines = run("-m", "pip", "list", "--format=freeze").lower().split()
        return dict(line.split("==") for line in lines)

    pip, url = ("-m", "pip", "--quiet"), f"git+{ROOT.as_uri()}"
    (torch,) = re.findall(r"^torch==\S+", (ROOT / "requirements.txt").read_text(), re.M)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    run(*pip, "install", torch, "numpy<2.3")  # not the newest NumPy, so that an upgrade would show
    before = installed()
    run(*pip, "wheel", "--no-deps", "--wheel-dir", "wheels", url)
    for name, source in (("wheel", str(next(folder.glob("wheels/*.whl")))), ("git", url)):
        run(*pip, "install", source)
        after = installed()
        assert all(after[package] == before[package] for package in ("torch", "numpy")), after
        assert not BOOK_TOOLS & after.keys(), BOOK_TOOLS & after.keys()
        print(run("-c", WHOLE + example), end="")
        run("-m", "chanattn_mini", "run", "kernel_error", "--out", name)
        assert {file.suffix for file in (folder / name).iterdir()} == {".json", ".png"}
        run(*pip, "uninstall", "--yes", "chanattn_mini")
        print(f"installed from {name}: the README's example and a quick study ran")

    cells = json.loads((ROOT / "book" / "welcome.ipynb").read_text("utf-8"))["cells"]
    cell = "".join(next(cell for cell in cells if cell["cell_type"] == "code")["source"])
    local = ROOT.as_uri().replace("://", "://localhost", 1)  # older pips insist on a host here
    filled = cell.replace('REPOSITORY = ""', f'REPOSITORY = "{local}"')
    run("-c", f"import numpy, torch\n{filled}\nimport chanattn_mini, ipywidgets, ppigrf")
    assert all(installed()[package] == before[package] for package in ("torch", "numpy"))
    run("-c", cell)  # with the package there, it needs no URL and does nothing
    print("the notebooks' first cell installed it from git, with no restart")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary).resolve())
