import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_copy_works_outside_the_checkout(tmp_path, origin):
    def call(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    pip = (sys.executable, "-m", "pip", "-q")
    if origin == "wheel":
        call(*pip, "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    call(*pip, "install", "--no-deps", "--target", "site", requirement)
    code = "import nestsave, numpy; nestsave.save('a.nest', {'w': numpy.ones(3)}); print(nestsave.__file__)"
    assert call(sys.executable, "-c", code).startswith(str(tmp_path))
    assert "float64 (3,)" in call(tmp_path / "site/bin/nestsave", "inspect", "a.nest")


def test_demo():
    output = subprocess.check_output([sys.executable, "-m", "tools.demo"], cwd=ROOT, text=True)
    assert "777 tensors" in output
    assert "same types and bits" in output
