"""Run the chapters with nbval as Colab would: each alone in an empty folder, against a wheel.

Name chapters, such as ``rates``, to run only those.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(folder: Path, names: list[str]) -> int:
    """Do it all inside ``folder``, and return pytest's status."""
    source, installed = folder / "source", folder / "installed"
    shutil.copytree(ROOT / "chanattn_mini", source / "chanattn_mini")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", source], cwd=folder, check=True
    )
    wheel = next(folder.glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", installed, wheel], check=True)
    for name in names or [file.stem for file in ROOT.glob("book/*.ipynb")]:
        (folder / "book" / name).mkdir(parents=True)
        shutil.copy(ROOT / "book" / f"{name}.ipynb", folder / "book" / name)

    environment = os.environ | {"PYTHONPATH": str(installed)}
    for variable in ("CHANATTN_MINI_IMAGENET", "CHANATTN_CACHE"):  # they may be relative paths
        if environment.get(variable) and Path(environment[variable]).exists():
            environment[variable] = str(Path(environment[variable]).resolve())
    origin = "import importlib.util as u; print(u.find_spec('chanattn_mini').origin)"
    found = subprocess.check_output([sys.executable, "-c", origin], cwd=folder, env=environment)
    assert Path(found.decode().strip()).is_relative_to(installed), found
    nbval = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "book"]
    return subprocess.run(nbval, cwd=folder, env=environment).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(run(Path(temporary).resolve(), sys.argv[1:]))
