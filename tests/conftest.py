import ctypes
import os
import runpy
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from fusedindex.search import loading
from fusedindex_cli import main

DEFAULT_CODE_WIDTH = 32  # bytes
SCRIPT_TIMEOUT_SECONDS = 300

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

if os.name == "nt" and hasattr(ctypes.windll.ntdll, "wine_get_version"):
    wine_directory = Path(__file__).with_name("wine")
    runpy.run_path(wine_directory / "sitecustomize.py")
    paths = [str(wine_directory), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # for the processes that tests start


@pytest.fixture(scope="session", autouse=True)
def restrict_numba_scan():
    """Leave optional scans to FAISS, which returns the same hits, except at the default width.

    Otherwise every width that the suite searches repeatedly would compile its own kernels, for
    seconds each. tests/search forces both scans at each kind of width.
    """
    load_by_policy = loading.should_use_numba

    def should_use_numba(width, *arguments):
        return width == DEFAULT_CODE_WIDTH and load_by_policy(width, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "should_use_numba", should_use_numba)
        yield


@pytest.fixture(scope="session")
def data_directory():
    """The directory of the real data sets, which are not part of the repository."""
    default_directory = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("FUSEDINDEX_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip("the real data sets are absent: set FUSEDINDEX_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def run_python():
    """Return a function that runs a script in a new process, and returns its stdout as words."""

    def run_script(script, *arguments, **options):
        command = [sys.executable, "-c", dedent(script), *map(str, arguments)]
        process = subprocess.run(
            command, capture_output=True, text=True, timeout=SCRIPT_TIMEOUT_SECONDS, **options
        )
        assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
        return process.stdout.split()

    return run_script


@pytest.fixture(scope="session")
def save_scene():
    """Return a function that saves a smooth random image at a path, and returns the image."""

    def save_image(path, seed, size=(160, 120), **options):
        noise = np.random.default_rng(seed).integers(0, 256, (18, 24, 3), np.uint8)
        image = Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        image.save(path, **options)
        return image

    return save_image


@pytest.fixture(scope="session")
def empty_photo_index(tmp_path_factory, save_scene):
    """The path of an index that is trained for photos and has no items."""
    directory = tmp_path_factory.mktemp("photos")
    save_scene(directory / "one.jpg", 0)
    assert main(["train", str(directory / "index"), "--images", str(directory)]) == 0
    return directory / "index"


@pytest.fixture
def few_synthetic_photos(monkeypatch):
    """Shorten the training for photos, in tests that do not depend on its synthetic images."""
    monkeypatch.setattr("fusedindex.images.training._MIN_GROUP_COUNT", 40)
