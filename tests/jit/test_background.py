"""The compiler process runs this installation's Python, independently of the current directory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fusedindex
from fusedindex.jit import background

PACKAGE_ROOT = str(Path(fusedindex.__file__).parents[1])


def get_import_path():
    return background.build_environment([background.__name__])["PYTHONPATH"].split(os.pathsep)


@pytest.mark.parametrize("executable", ["", None, "host-application"])
def test_the_interpreter_does_not_depend_on_sys_executable(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    command = [background.find_interpreter(), "-c", "import sys; print(sys.version)"]
    assert subprocess.check_output(command, text=True, timeout=60).strip() == sys.version


def test_an_installation_without_an_executable_has_no_interpreter(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "exec_prefix", str(tmp_path))
    monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path))
    assert background.find_interpreter() is None


def test_the_import_path_omits_the_current_directory(monkeypatch, tmp_path):
    library_directory = str(tmp_path / "site-packages")
    monkeypatch.chdir(tmp_path)
    entries = ["", ".", "lib", str(tmp_path), library_directory, PACKAGE_ROOT]
    monkeypatch.setattr(sys, "path", entries)
    assert get_import_path() == [library_directory, PACKAGE_ROOT]


def test_the_import_path_includes_a_package_in_the_current_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(PACKAGE_ROOT)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path)])
    assert get_import_path() == [PACKAGE_ROOT, str(tmp_path)]
