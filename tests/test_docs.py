"""The docs' examples run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from fusedindex_cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def enter_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_first_python_example_finds_its_query(page):
    names = {}
    exec(read_code_blocks(page, "python")[0], names)
    hits = names["hits"]
    assert hits.ids.shape[0] == 1
    assert hits.distances[0, 0] <= 8


def run_python_blocks(page):
    names = {}
    for block in read_code_blocks(page, "python"):
        exec(block, names)
    return names


def test_the_examples_of_the_api_run_in_sequence():
    names = run_python_blocks("docs/api.md")
    assert names["hashes"].duplicates(radius=1) == [["a.jpg", "b.jpg"]]
    assert len(names["index"]) == 598


def test_the_example_of_results_fills_in_a_merged_row():
    assert run_python_blocks("docs/results.md")["clean"]["phone"][0].as_py() == "555 0172"


def test_the_example_of_records_links_both_products():
    names = run_python_blocks("docs/records.md")
    assert names["links"].right.tolist() == ["c8", "c7"]
    assert names["hits"].ids.tolist() == [["c9"]]


def test_the_example_of_rules_prints_what_it_says():
    exec(read_code_blocks("docs/groups.md", "python")[0], names := {})
    assert names["links"].groups == [["c1", "b1"]]
    assert names["later"].groups == [["c1", "b1", "w1"]]


def test_the_example_of_feedback_learns_the_products():
    exec(read_code_blocks("docs/feedback.md", "python")[0], names := {})
    assert names["hits"].ids[0, 0] == 1
    assert names["hits"].probabilities[0, 0] > 0.5 > names["hits"].probabilities[0, 1]


def test_the_example_of_text_search_corrects_its_query(capsys):
    exec(read_code_blocks("docs/search.md", "python")[0], {})
    assert capsys.readouterr().out.split()[:2] == ["1", "2"]


def test_the_command_line_tour():
    classes = np.arange(60) % 3
    rng = np.random.default_rng(0)
    for name, count in (("gist", 60), ("sift", 60), ("new_gist", 2), ("new_sift", 2)):
        np.save(name, classes[:count, None] + rng.normal(size=(count, 8)))
    Path("labels.csv").write_text("label\n" + "".join(f"{label}\n" for label in classes))
    Path("shop.csv").write_text("brand,price\n" + "".join(f"acme,{n}\n" for n in range(60)))
    lines = read_code_blocks("docs/cli.md", "sh")[0].splitlines()
    assert len(lines) > 8
    for line in lines:
        assert main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text("utf-8"))
    missing = [
        (target, anchor)
        for target, anchor in links
        if anchor not in list_anchors(page.parent / (target or page.name))
    ]
    assert missing == []
