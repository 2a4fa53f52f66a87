"""`duplicates --drop`, `--move-to` and `--reference` lose no photo."""

import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fusedindex import FusedIndex, Images

VERSION_2_INDEX = Path(__file__).parents[1] / "storage" / "version-2" / "photos.fidx"
needs_links = pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege")


@pytest.fixture
def add_photos(run, empty_photo_index):
    shutil.copytree(empty_photo_index, "index")
    return lambda paths="album": run(f"add index --images {paths}")


def list_dropped(run, options=""):
    return [row["id"] for row in run(f"duplicates index --drop --format jsonl {options}").records]


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def overwrite_silently(path):
    """Change the bytes of `path`, but not its size or time."""
    status = Path(path).stat()
    Path(path).write_bytes(Path(path).read_bytes()[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_the_thumbnail_is_dropped_and_marked(run, add_photos, save_scene):
    save_scene("album/a_thumbnail.jpg", 0, (48, 36))
    save_scene("album/original.png", 0)
    add_photos()
    assert list_dropped(run) == ["a_thumbnail.jpg"]
    run("duplicates index --plot sheet.svg")
    assert "group 1: keep" in Path("sheet.svg").read_text()
    assert "160 x 120" in Path("sheet.svg").read_text()


@pytest.mark.parametrize("name", ["a.jpg", "b.jpg"])
@pytest.mark.parametrize(
    "change", [os.remove, overwrite_silently, lambda path: os.truncate(path, 9)]
)
def test_nothing_is_dropped_beside_a_changed_file(run, add_photos, save_scene, change, name):
    save_scene("album/a.jpg", 0)
    shutil.copy2("album/a.jpg", "album/b.jpg")
    add_photos()
    assert list_dropped(run) == ["b.jpg"]
    change(f"album/{name}")
    assert list_dropped(run) == []
    assert "stays" in run("duplicates index --drop").err


def test_the_next_best_copy_replaces_a_lost_keeper(run, add_photos, save_scene):
    save_scene("album/best.png", 0)
    save_scene("album/bad.jpg", 0, quality=20)
    save_scene("album/good.jpg", 0, quality=80)
    add_photos()
    os.utime("album/good.jpg", (0, 0))  # its bytes are unchanged
    Path("album/best.png").unlink()
    assert list_dropped(run) == ["bad.jpg"]


def test_a_copy_that_holds_more_than_its_keeper_stays(run, add_photos, save_scene):
    picture = save_scene("album/plain.png", 0)
    picture.save(
        "album/stereo.jpg", "MPO", save_all=True, append_images=[picture.rotate(9)], quality=9
    )
    picture = save_scene("album/other.png", 1)
    grain = np.random.default_rng(0).normal(0, 12, (480, 640, 1))
    detailed = (np.asarray(picture.resize((640, 480))) + grain).clip(0, 255).astype("u1")
    Image.fromarray(detailed).crop((60, 50, 580, 440)).save("album/detail.png")
    add_photos()
    rows = run("duplicates index --format jsonl").records
    assert len(rows) == 4
    assert {"stereo.jpg", "detail.png", "other.png"} <= {row["id"] for row in rows if row["keep"]}


def test_a_wide_radius_drops_no_other_picture(run, add_photos, save_scene):
    for seed in range(3):
        save_scene(f"album/{seed}.jpg", seed)
    add_photos()
    assert len(run("duplicates index --radius 256 --format jsonl").records) == 3
    assert list_dropped(run, "--radius 256") == []


def test_a_file_under_two_ids_or_an_unknown_one_is_not_dropped(run, add_photos, save_scene):
    save_scene("album/a.jpg", 0)
    save_scene("album/b.jpg", 1)
    with FusedIndex.edit("index") as index:
        twice = Images(["album/a.jpg"] * 2)
        index.add(twice, ["first", "second"], twice.metadata)
        index.add(Images(["album/b.jpg"] * 2), ["third", "fourth"])
    assert len(run("duplicates index --format jsonl").records) == 4
    assert list_dropped(run) == []


def test_an_index_without_profiles_is_cleaned_up_by_its_files(run, save_scene):
    save_scene("album/a_thumbnail.jpg", 0, (48, 36))
    picture = save_scene("album/original.png", 0)
    picture.save("album/pages.tif", save_all=True, append_images=[picture.rotate(90)])
    with FusedIndex.edit(shutil.copytree(VERSION_2_INDEX, "index")) as index:
        index.remove(index.ids())
        photos = Images("album")
        index.add(photos, range(3), photos.metadata)
    assert 0 in list_dropped(run)
    assert 2 not in list_dropped(run)


@pytest.fixture
def library(add_photos, save_scene):
    """Three originals, each with a worse copy that has sidecars."""
    for seed in range(3):
        save_scene(f"album/originals/{seed}.png", seed)
        save_scene(f"album/sent/{seed}/copy.jpg", seed, quality=40)
        for name in ("copy.XMP", "copy.jpg.json"):
            Path(f"album/sent/{seed}/{name}").write_text(f"{name} of {seed}")
    add_photos()
    return read_files("album")


def test_copies_move_with_their_sidecars(run, library):
    Path("album/sent/0/copy.CR2").write_text("a RAW file, which needs the XMP file too")
    result = run("duplicates index --move-to removed")
    assert result.out.split() == [f"sent/{seed}/copy.jpg" for seed in range(3)]
    moved = {
        name: library[name] for name in library if "sent" in name and name != "sent/0/copy.XMP"
    }
    assert read_files("removed") == moved
    assert read_files("album").keys() == library.keys() - moved.keys() | {"sent/0/copy.CR2"}
    assert FusedIndex.load("index").ids().tolist() == [f"originals/{n}.png" for n in range(3)]


@pytest.mark.parametrize("name", ["copy.jpg", "copy.XMP"])
def test_nothing_is_overwritten(run, library, name):
    Path("removed/sent/1").mkdir(parents=True)
    Path(f"removed/sent/1/{name}").write_text("another file")
    assert "sent/1/copy.jpg was not moved" in run("duplicates index --move-to removed").err
    assert read_files("removed/sent/1") == {name: b"another file"}
    assert len(read_files("album/sent/1")) == 3
    assert "sent/1/copy.jpg" in FusedIndex.load("index")


@pytest.mark.parametrize("directory", ["album", "album/originals", ".", "album/originals/0.png"])
def test_a_destination_that_holds_photos_is_refused(run, library, directory):
    assert "cannot move copies" in run(f"duplicates index --move-to {directory}", ok=False).err
    assert read_files("album") == library


def test_paths_outside_the_destination_are_not_followed(run, add_photos, save_scene, tmp_path):
    save_scene("album/a.png", 0)
    save_scene("card/a.jpg", 0, quality=40)
    add_photos(f"album ../{tmp_path.name}/card")
    run("duplicates index --move-to removed")
    assert list(read_files("removed")) == ["card/a.jpg"]


def test_reference_files_and_the_best_copy_stay(run, library):
    options = "--reference album/sent/0 --reference album/sent/../sent/2"
    assert list_dropped(run, options) == ["sent/1/copy.jpg"]
    run(f"duplicates index --move-to removed {options}")
    assert read_files("album") == {n: data for n, data in library.items() if "sent/1" not in n}
    assert "reference directory" in run("duplicates index --drop --reference typo", ok=False).err


@needs_links
def test_links_and_their_targets_stay(run, add_photos, save_scene):
    for seed in range(2):
        save_scene(f"album/{seed}.png", seed)
    save_scene("elsewhere/0.jpg", 0, quality=40)
    save_scene("album/1.jpg", 1, quality=40)
    Path("album/0.jpg").symlink_to("../elsewhere/0.jpg")
    Path("favourites").mkdir()
    Path("favourites/1.jpg").symlink_to("../album/1.jpg")
    add_photos()
    assert list_dropped(run) == ["1.jpg"]
    assert list_dropped(run, "--reference favourites") == []


# Importing these takes longer than a move.
PRELOADED_MODULES = [
    "faiss",
    "fusedindex.images.application",
    "fusedindex.images.cleanup",
    "fusedindex.index",
    "fusedindex.matching.duplicates",
    "fusedindex_cli.app",
    "pyarrow",
    "pytest",
]
KILLED_MOVE = """
import errno, os, sys
from fusedindex_cli import main

def intercept(event, arguments):
    global remaining_steps
    is_change = event in ("os.link", "os.rename", "os.remove", "os.utime", "os.chmod")
    if not is_change or not str(arguments[0]).startswith(os.getcwd()):
        return
    if event != "os.remove" or os.path.exists(arguments[0]):
        remaining_steps -= 1
    if remaining_steps < 0:
        os._exit(9)
    if event == "os.link" and file_system == "no links":
        raise OSError(errno.EPERM, "no hard links")
    if event == "os.link" and file_system == "other device" and "album" in str(arguments[0]):
        raise OSError(errno.EXDEV, "another device")

sys.addaudithook(intercept)
sys.exit(main(["duplicates", "index", "--move-to", "removed"]))
"""


@pytest.mark.parametrize(
    ("seed", "file_system", "max_steps"),
    [(0, "same", 9), (1, "other device", 30), (2, "no links", 9)],
)
def test_a_killed_move_loses_nothing_and_resumes(library, seed, file_system, max_steps):
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    rng = np.random.default_rng(seed)
    kill_count = 0
    while True:
        step_count = int(rng.integers(max_steps // 3, max_steps))
        variables = {"remaining_steps": step_count, "file_system": file_system}
        process = multiprocessing.Process(target=exec, args=(KILLED_MOVE, variables))
        process.start()
        process.join()
        remaining, moved = read_files("album"), read_files("removed")
        assert remaining.items() <= library.items()
        assert (remaining | moved).items() >= library.items()
        FusedIndex.load("index").verify()
        if process.exitcode != 9:
            break
        kill_count += 1
    assert (process.exitcode, kill_count > 0) == (0, True)
    assert moved == {name: data for name, data in library.items() if name.startswith("sent")}
    assert list(remaining.keys() & moved.keys()) == []
    assert sorted(FusedIndex.load("index").ids()) == sorted(remaining)
