"""The review page of records, in a browser: from opening it to a better `link`."""

import csv
import json
import re
import runpy
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from fusedindex import InputError, Records, StorageError, link
from fusedindex.records import AnswerFiles

PEOPLE = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "people.py")
MARKUP = '</td></script><img src="x.png" onerror="document.title=1"><b>&amp; {{ 7 * 7 }}'
FORMULA = '=SUM(1,"2")'
ID_FORMATS = ["=1+{}", "00{}", '<i>"{}",</i>', "@é{}", "12345678901234567{}"]
PAIR_COUNT = 30

pytestmark = pytest.mark.filterwarnings("ignore:.* pairs are in doubt")


@pytest.fixture(scope="module")
def people():
    """A table in which some different people share a household, and its matching pairs of ids."""
    table, entities = PEOPLE["generate_one_table"](300)
    table = {name: column.tolist() for name, column in table.items()}
    entities = entities.tolist()
    for row in range(0, 120, 2):
        for name, column in table.items():
            column.append(column[row + 1 if name == "first" else row])
        entities.append(-1 - row)
    count = len(entities)
    ids = [ID_FORMATS[row % len(ID_FORMATS)].format(row) for row in range(count)]
    extra_columns = {MARKUP: [MARKUP] * count, "total": [FORMULA] * count, "fax": [""] * count}
    matches = {
        frozenset((ids[first], ids[second]))
        for first, second in combinations(range(count), 2)
        if entities[first] == entities[second]
    }
    return Records({"id": ids, **table, **extra_columns}, metadata_columns=["total"]), matches


@pytest.fixture(scope="module")
def links(people):
    return link(people[0])


@pytest.fixture(scope="module")
def page_path(links, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "review.html"
    links.write_review(path, PAIR_COUNT)
    return path


def compute_f1(links, matches):
    pairs = {frozenset(pair) for group in links.groups for pair in combinations(group, 2)}
    return 2 * len(pairs & matches) / (len(pairs) + len(matches))


def read_visible_ids(page):
    titles = page.locator(".pair:visible th.value").all_text_contents()
    return [title.partition(" ")[2] for title in titles]


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def list_page_pairs(path):
    """Return the ids of the pairs of the page at `path`, without a browser."""
    data = json.loads(re.search(r'application/json">(.*?)</script>', path.read_text("utf-8"))[1])
    return [tuple(row[:2]) for row in csv.reader(each["match"] for each in data["answerLines"])]


def press_keys(page, keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_answers_improve_the_links(people, links, page_path, open_page, save_download):
    records, matches = people
    page = open_page(page_path)
    for _ in range(PAIR_COUNT):
        page.keyboard.press("y" if frozenset(read_visible_ids(page)) in matches else "n")
    assert page.inner_text("#summary-title") == "Every pair has an answer"
    answers_path = save_download(page)
    assert answers_path.name == "review.answers.csv"
    assert page.inner_text("#status") == "30 of 30 answered · saved"

    reviewed = link(records, pairs=answers_path)
    assert len(reviewed.pairs) == PAIR_COUNT
    assert all((frozenset(ids) in matches) == is_match for *ids, is_match in reviewed.pairs)
    assert compute_f1(reviewed, matches) > compute_f1(links, matches) + 0.1

    # The next page has other pairs, and its file has the first page's answers too.
    next_path = answers_path.with_name("next.html")
    reviewed.write_review(next_path, 5)
    assert set(list_page_pairs(next_path)).isdisjoint(list_page_pairs(page_path))
    page = open_page(next_path)
    page.keyboard.press("u")
    *earlier_rows, new_row = read_rows(save_download(page))
    assert sorted(earlier_rows) == sorted(read_rows(answers_path))
    assert new_row[2] == "unsure"


def test_a_pair_shows_its_text_marks_and_weights(links, page_path, open_page):
    page = open_page(page_path)
    rows = page.locator(".pair:visible tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )
    cells = {name: values for name, *values in rows}
    assert cells[MARKUP][:2] == [MARKUP, MARKUP]
    assert cells["total"] == [FORMULA, FORMULA, ""]
    assert "fax" not in cells
    assert page.locator("img, b, i").count() == 0
    assert page.locator(".pair:visible mark").count() > 0
    explanation = links.explain_pair(*read_visible_ids(page)).to_pylist()
    for row in explanation[:5]:
        assert (row["column"] in cells) == bool(row["left"] or row["right"])
        left, right, weight = cells.get(row["column"], ["", "", ""])
        assert [left, right] == [row["left"] or "", row["right"] or ""]
        assert float(weight or 0) == pytest.approx(row["weight"], abs=0.051)

    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_security_policy_blocks_added_scripts_and_files(browser, page_path):
    (page_path.parent / "style.css").write_text("body { display: none }")
    modified_path = page_path.with_name("modified.html")
    additions = '<link rel="stylesheet" href="style.css"><script>document.title = 1</script>'
    modified_path.write_bytes(
        page_path.read_bytes().replace(b"<main>", f"<main>{additions}".encode())
    )
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto(modified_path.as_uri())
        assert page.title() == "Do these records match?" and page.is_visible("body")


def test_undo_and_answers_survive_a_reload(page_path, open_page, save_download):
    page = open_page(page_path)
    press_keys(page, ["y", "n", "u", "ArrowLeft", "ArrowLeft", "Y"])
    visible_ids = read_visible_ids(page)
    page.reload()
    assert read_visible_ids(page) == visible_ids
    assert page.inner_text("#status") == "3 of 30 answered · unsaved"
    assert [row[2] for row in read_rows(save_download(page))[1:]] == ["1", "1", "unsure"]
    page.keyboard.press("Control+z")
    assert page.get_attribute("footer [data-answer=different]", "aria-pressed") == "true"
    page.click("#undo")
    page.click("footer [data-answer=match]")
    assert [row[2] for row in read_rows(save_download(page))[1:]] == ["1", "0", "1"]


def test_a_held_key_and_a_browser_shortcut_give_no_answer(page_path, open_page):
    page = open_page(page_path)
    for _ in range(3):
        page.keyboard.down("y")
    page.keyboard.press("Control+y")
    assert page.inner_text("#status").startswith("1 of 30")


def test_the_page_works_and_warns_without_storage(page_path, open_page, save_download):
    page = open_page(page_path, "Storage.prototype.setItem = () => { throw new Error(); };")
    page.keyboard.press("y")
    assert page.is_visible("#storage-warning")
    assert len(read_rows(save_download(page))) == 2


def test_the_file_is_that_of_ask_and_survives_a_spreadsheet(
    people, page_path, open_page, save_download, tmp_path
):
    page = open_page(page_path)
    press_keys(page, "ynu" * (PAIR_COUNT // 3))
    path = save_download(page)
    answer_files = AnswerFiles([people[0]])
    answers, skipped_count = answer_files.read_answers(path, "utf-8")
    assert (len(answers), skipped_count) == (PAIR_COUNT, 0)
    for answer in answers:
        answer_files.append_answer(tmp_path / "asked.csv", answer)
    assert path.read_bytes() == (tmp_path / "asked.csv").read_bytes()

    header, *rows = read_rows(path)
    assert {cell[0] for row in rows for cell in row[:2]} == set("'0<1")
    with path.open("w", newline="", encoding="utf-8") as file:
        # A spreadsheet drops leading zeros, and rounds long numbers.
        rounded = [[f"{int(c):G}" if c.isdecimal() else c for c in row] for row in rows]
        csv.writer(file).writerows([header, *rounded])
    assert answer_files.read_answers(path, "utf-8") == (answers, 0)


def test_two_tables_are_aligned_and_one_to_one_holds(tmp_path, open_page, save_download):
    left, right, _ = PEOPLE["generate_two_tables"](200)
    right = {{"last": "surname", "town": "TOWN"}.get(name, name): right[name] for name in right}
    left = {name: np.r_[column, column[:40]] for name, column in left.items()}
    left["born"][-40:] = ""
    link(left, right, one_to_one=True).write_review(tmp_path / "review.html", 20)
    pairs = list_page_pairs(tmp_path / "review.html")
    assert [len(set(ids)) for ids in zip(*pairs, strict=True)] == [20, 20]

    page = open_page(tmp_path / "review.html")
    left_row, right_row = map(int, read_visible_ids(page))
    cells = page.locator(".pair:visible tr", has_text="last / surname").locator("td.value")
    expected = [left["last"][left_row] or "", right["surname"][right_row] or ""]
    assert cells.all_text_contents() == expected
    press_keys(page, "y" * 20)
    assert len(link(left, right, one_to_one=True, pairs=save_download(page)).pairs) == 20


def test_the_pairs_are_on_both_sides_of_the_threshold(links, page_path):
    pairs = [[id.removeprefix("'") for id in pair] for pair in list_page_pairs(page_path)]
    log_odds = [sum(links.explain_pair(*pair)["weight"].to_pylist()) for pair in pairs]
    assert len(set(map(frozenset, pairs))) == PAIR_COUNT
    assert 5 <= sum(value > 0 for value in log_odds) <= PAIR_COUNT - 5


def test_a_page_without_pairs_says_so(tmp_path, open_page):
    link({"name": ["Ann Lee"]}).write_review(tmp_path / "review.html")
    page = open_page(tmp_path / "review.html")
    press_keys(page, ["y", "ArrowRight", "z"])
    assert page.inner_text("#summary") == "There are no pairs to review"


def test_a_wrong_path_or_count_is_refused(links, tmp_path):
    with pytest.raises(InputError, match=r"must end in \.html"):
        links.write_review(tmp_path / "people.csv")
    with pytest.raises(StorageError, match="does not exist"):
        links.write_review(tmp_path / "absent" / "review.html")
    with pytest.raises(InputError, match="count"):
        links.write_review(tmp_path / "review.html", 0)
    assert list(tmp_path.iterdir()) == []
