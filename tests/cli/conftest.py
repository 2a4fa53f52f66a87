import io
import json
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from fusedindex_cli import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def records(self):
        """The output, parsed as JSON Lines."""
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, and asserts that it succeeds if and only if `ok`."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, ok=True):
        result = CommandResult(main(shlex.split(line)), *capsys.readouterr())
        assert (result.status == 0) == ok, result.err
        return result

    return run_command


def run_silently(arguments):
    """Run a command for a session fixture, which cannot use `capsys`."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as stderr:
        assert main(arguments) == 0, stderr.getvalue()


class InterruptedInput(io.StringIO):
    """Simulates Ctrl-C at the end of its text."""

    def readline(self):
        if line := super().readline():
            return line
        raise KeyboardInterrupt


@pytest.fixture
def set_stdin(monkeypatch):
    """Makes stdin give `text`, and then end of file or, with `interrupt`, Ctrl-C."""

    def replace_stdin(text, interrupt=False):
        monkeypatch.setattr("sys.stdin", (InterruptedInput if interrupt else io.StringIO)(text))

    return replace_stdin


@pytest.fixture(scope="module")
def scheduler_address():
    """The address of a cluster of two threads of this process, which serializes data over TCP."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        memory_limit=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="session")
def built_shop(tmp_path_factory):
    """The directory that `shop` copies, and the features in it."""
    directory = tmp_path_factory.mktemp("shop")
    with chdir(directory):
        features = write_shop_files()
        line = (
            "build shop -f text.csv -f image.npy --id-column sku --label-column kind "
            "--metadata about.csv --bits 32 --method fusion"
        )
        run_silently(line.split())
    return directory, features


@pytest.fixture
def shop(run, built_shop):
    """Copies the shop's files and its index `shop` to the working directory. Gives its features."""
    directory, features = built_shop
    shutil.copytree(directory, ".", dirs_exist_ok=True)
    return features


def write_shop_files():
    """Write 60 items of 3 classes as text.csv, image.npy and about.csv. Return their features."""
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    ids = [f"{row:03}" for row in range(60)]
    features = {
        name: rng.normal(size=(3, width))[labels] * 3 + rng.normal(size=(60, width))
        for name, width in (("text", 6), ("image", 4))
    }
    table = pd.DataFrame(features["text"], pd.Index(ids, name="sku")).add_prefix("t")
    table.assign(kind=labels).to_csv("text.csv")
    np.save("image.npy", features["image"])
    metadata = {"brand": ["acme", "zed"] * 30, "price": np.arange(60) * 1.5, "new": labels == 0}
    pd.DataFrame({"sku": ids, **metadata})[::-1].to_csv("about.csv", index=False)
    return features
