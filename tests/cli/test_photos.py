import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from fusedindex import FusedIndex
from fusedindex.images import dataset


def create_scene(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (18, 24, 3), np.uint8)
    return Image.fromarray(noise).resize((160, 120), Image.Resampling.BICUBIC)


def save_image(path, picture):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*.*")}


@pytest.fixture
def album(run, empty_photo_index):
    for seed in range(6):
        save_image(f"album/{seed}.jpg", create_scene(seed))
    save_image("album/sent/$é$.png", ImageOps.mirror(Image.open("album/2.jpg")))
    shutil.copytree(empty_photo_index, "index")
    run("add index --images album")


def list_groups(run):
    return [(row["group"], row["id"]) for row in run("duplicates index --format jsonl").records]


def test_groups_hits_and_their_sheets(run, album):
    before = read_files("album")
    assert list_groups(run) == [(1, "2.jpg"), (1, "sent/$é$.png")]
    hits = run("search index --images album/3.jpg album/4.jpg -k 1 --format jsonl").records
    assert [(hit["query"], hit["id"]) for hit in hits] == [
        (f"album/{n}.jpg", f"{n}.jpg") for n in (3, 4)
    ]
    for command in (
        "duplicates index",
        "duplicates index --pairs",
        "search index --id 2.jpg",
        "search index --images album --radius 0",
    ):
        run(f"{command} --plot sheet.png")
        with Image.open("sheet.png") as sheet:
            assert np.ptp(np.asarray(sheet.convert("RGB")), axis=2).mean() > 5  # it shows colours
    assert "may be a photo" in run("duplicates index --plot album/1.jpg", ok=False).err
    assert "may be a photo" in run("duplicates index --plot album/sent/$é$.png", ok=False).err
    assert read_files("album") == before


def test_adding_again_decodes_only_what_is_new_or_changed(run, album, monkeypatch):
    with FusedIndex.edit("index") as index:
        index.set_metadata(["1.jpg"], {"stars": [5]})
    save_image("album/1.jpg", create_scene(4).rotate(180))
    save_image("album/new.jpg", create_scene(7))
    Path("album/bad.jpg").write_text("no picture")
    decoded, decode = [], dataset.decode_source
    monkeypatch.setattr(
        dataset, "decode_source", lambda path: decoded.append(path.name) or decode(path)
    )
    assert "skipped bad.jpg" in run("add index --images album").err
    assert sorted(decoded) == ["1.jpg", "bad.jpg", "new.jpg"]
    assert list_groups(run)[:2] == [(1, "2.jpg"), (1, "sent/$é$.png")]
    assert list_groups(run)[2:] == [(2, "4.jpg"), (2, "1.jpg")]
    assert FusedIndex.load("index").metadata(["1.jpg"])["stars"] == [5]
    assert "Added 0 items. index holds 8." in run("add index --images album/sent").err


def test_another_directory_with_the_same_names_replaces_nothing(run, album):
    save_image("card/0.jpg", create_scene(5))
    run("add index --images card")
    assert list_groups(run)[2:] == [(2, "5.jpg"), (2, "card/0.jpg")]
    assert "index holds 8." in run("add index --images card").err


def test_a_moved_directory_is_known(run, album):
    Path("album").rename("moved")
    run("duplicates index --plot sheet.png")  # from the kept thumbnails
    assert "index holds 7." in run("add index --images moved").err


def test_a_file_that_is_gone_is_never_the_one_to_keep(run, album):
    Path("album/2.jpg").unlink()
    assert list_groups(run) == [(1, "sent/$é$.png"), (1, "2.jpg")]
    assert run("duplicates index --drop").out == ""
    assert "--prune would remove 1" in run("add index --images album").err
    run("add index --images album --prune")
    assert list_groups(run) == []


def test_folder_labels_and_own_features_on_a_cluster(run):
    colours = ["red", "blue"] * 12
    for seed, colour in enumerate(colours):
        save_image(
            f"pets/{colour}/{seed % 3}/{seed}.png",
            ImageOps.colorize(create_scene(seed).convert("L"), "black", colour),
        )
    rows = [f"{colour}/{seed % 3}/{seed}.png,{seed}.5,0.5\n" for seed, colour in enumerate(colours)]
    Path("own.csv").write_text("id,a,b\n" + "".join(rows))
    given = "--images pets -f own.csv --folder-labels"
    run(f"build here {given} --bits 32 --method reliability")
    run(f"build there {given} --bits 32 --method reliability --cluster local")
    here, there = FusedIndex.load("here"), FusedIndex.load("there")
    assert np.array_equal(here.codes(), there.codes())
    assert there.features(["blue/1/7.png"])["own"][0, 0] == pytest.approx(7.5, 0.01)
    assert run(f"evaluate there {given} --format jsonl").records[0]["precision_at_k"] > 0.95


def test_compare_leaves_the_thumbnails_out(run):
    for seed in range(40):
        save_image(f"{'ab'[seed % 2]}/{seed}.png", create_scene(seed))
    rows = run("compare --images a b --folder-labels --method lsh --bits 16 --format jsonl").records
    assert "layout" in (features := {row["feature"] for row in rows})
    assert "thumbnail" not in features


def test_refusals(run, shop):
    save_image("album/0.jpg", create_scene(0))
    assert "not trained on images" in run("search shop --images album", ok=False).err
    assert "draws photos" in run("search shop --id 001 --plot sheet.png", ok=False).err
    assert "several directories" in run("build new --images album --folder-labels", ok=False).err
    assert "found no photos" in run("build new --images shop", ok=False).err
