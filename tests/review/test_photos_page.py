"""The review page of photos, in a browser, and its decisions on the command line."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from fusedindex.images import review
from fusedindex_cli import main

SCENE_COUNT = 3
SMALL_NAME = "0_small.jpg" if os.name == "nt" else "0_<img src=x>.jpg"
DECISIONS = "--decisions review.decisions.jsonl"


@pytest.fixture
def run(empty_photo_index, save_scene, tmp_path, monkeypatch, capsys):
    """Index an album, and return a function that runs a command and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, ok=True):
        status = main(shlex.split(line))
        output = capsys.readouterr()
        assert (status == 0) == ok, output.err
        return output

    for seed in range(SCENE_COUNT):
        save_scene(f"album/{seed}.png", seed)
        save_scene(f"album/{seed}_copy.jpg", seed, quality=50)
    save_scene(f"album/{SMALL_NAME}", 0, (80, 60))
    shutil.copytree(empty_photo_index, "index")
    run_command("add index --images album")
    return run_command


def list_dropped(run, options=DECISIONS):
    return set(run(f"duplicates index --drop {options}").out.splitlines())


def list_marked(page, decision):
    return set(page.locator(f".photo[data-decision={decision}] .name").all_text_contents())


def click_action(page, name, action):
    page.locator(".photo", has_text=name).locator(f"[data-action={action}]").click()


def test_the_decisions_govern_drop_and_move_to(run, open_page, save_download):
    run("duplicates index --review review.html")
    page = open_page("review.html")
    assert list_marked(page, "Drop") == list_dropped(run, "")
    assert page.inner_text("#status").startswith("3 groups · 4 to drop")
    assert "80 × 60" in page.locator(".photo", has_text=SMALL_NAME).inner_text()  # noqa: RUF001
    assert page.evaluate("Promise.all([...document.images].map(i => i.decode()))") == [None] * 7

    click_action(page, SMALL_NAME, "keep")
    for key in ["ArrowDown", "ArrowRight", "x", "ArrowDown", "ArrowRight", "k"]:
        page.keyboard.press(key)
    page.reload()
    page.keyboard.press("z")
    expected = {"0.png", "0_copy.jpg", "2_copy.jpg"}
    assert list_marked(page, "Drop") == expected
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    save_download(page)
    assert list_dropped(run) == expected
    for _ in range(2):
        run(f"duplicates index {DECISIONS} --move-to copies")
        assert {path.name for path in Path("copies").glob("[0-9]*")} == expected


def test_a_group_splits_into_two_with_a_keeper_each(run, save_scene, open_page, save_download):
    save_scene("album/0_other.jpg", 0, quality=70)
    run("add index --images album")
    run("duplicates index --review review.html")
    page = open_page("review.html")
    click_action(page, "0_copy.jpg", "split")
    click_action(page, "0_other.jpg", "split")
    click_action(page, "0_other.jpg", "join")
    save_download(page)
    assert list_marked(page, "Keeper") == {"0.png", "0_copy.jpg", "1.png", "2.png"}
    assert list_dropped(run) == {SMALL_NAME, "0_other.jpg", "1_copy.jpg", "2_copy.jpg"}


def test_a_reference_photo_stays_whatever_the_keeper(run, open_page, save_download):
    run("duplicates index --review review.html --reference album")
    page = open_page("review.html")
    click_action(page, "1_copy.jpg", "keep")
    assert "1.png" in list_marked(page, "Stays")
    save_download(page)
    assert list_dropped(run) == set()


def test_no_photo_is_dropped_after_a_change_since_the_review(
    run, save_scene, open_page, save_download
):
    run("duplicates index --review review.html")
    save_download(open_page("review.html"))
    save_scene("album/0.png", 10)
    save_scene("album/1_copy.jpg", 11)
    Path("album/2.png").unlink()
    assert list_dropped(run) == set()
    run("add index --images album --upsert")
    run("remove index 2.png")
    output = run(f"duplicates index --drop {DECISIONS}")
    assert output.out == "" and output.err.count("since the review") == 4


def test_many_groups_are_shown_in_pages(run, open_page, monkeypatch):
    write_page = review.write_page

    def write_repeated_groups(path, name, data):
        write_page(path, name, data=data | {"groups": data["groups"] * 700})

    monkeypatch.setattr(review, "write_page", write_repeated_groups)
    run("duplicates index --review review.html")
    page = open_page("review.html")
    page.keyboard.press("n")
    assert page.inner_text("#progress span") == "Page 2 of 88"
    assert page.locator(".group h2").all_text_contents() == [f"Group {n}" for n in range(25, 49)]


def test_wrong_options_and_decisions_are_refused(run):
    Path("answers.csv").write_text("left,right,match\n")
    photo = '{"id": "0.png", "hash": ""}'
    Path("twice.jsonl").write_text(f'{{"keep": {photo}, "drop": [{photo}]}}')
    for options, message in {
        "--review album/0.png": "must end in .html",
        "--review review.html --move-to copies": "only one of",
        "--decisions twice.jsonl --radius 3": "leave out",
        "--decisions answers.csv": "line 1: expected a decision",
        "--decisions twice.jsonl": "2 decisions about '0.png'",
        "--decisions absent.jsonl": "absent.jsonl",
    }.items():
        assert message in run(f"duplicates index {options}", ok=False).err
