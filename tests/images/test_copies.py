"""From photos to groups."""

import io
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from fusedindex import CorruptIndexError, FusedIndex, Images


def compress_jpeg(image, quality=40):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def add_caption(image):
    ImageDraw.Draw(image := image.copy()).text((10, 130), "SOLD OUT", "white", font_size=36)
    return image


EDITS = [
    lambda image: image,
    compress_jpeg,
    add_caption,
    ImageOps.mirror,
    ImageOps.grayscale,
    lambda image: image.resize((90, 50)),
    lambda image: image.crop((40, 10, 225, 160)),
    lambda image: image.rotate(8),
    lambda image: image.rotate(90, expand=True),
    lambda image: ImageOps.expand(image, 25, "white"),
    lambda image: ImageEnhance.Brightness(image).enhance(0.5),
]


@pytest.fixture(scope="module")
def photos(generators):
    scenes = [generators.create_scene(seed) for seed in range(40)]
    return Images(scenes + [edit(scene) for edit, scene in zip(EDITS, scenes, strict=False)])


@pytest.fixture(scope="module")
def trained(photos):
    return FusedIndex().train(photos)


def find_groups(trained, pictures):
    (index := copy(trained)).add(Images(pictures))
    return index.duplicates()


GROUPS = [[row, 40 + row] for row in range(len(EDITS))]


def test_a_directory_that_holds_copies(trained, photos, tmp_path, generators):
    (index := copy(trained)).add(photos, photos.ids)
    assert index.duplicates() == GROUPS
    index.save(tmp_path / "index")
    loaded = FusedIndex.load(tmp_path / "index")
    assert np.array_equal(loaded.features()["thumbnail"].round(), photos["thumbnail"][:])
    hits = loaded.search(
        Images([ImageOps.flip(generators.create_scene(20)), generators.create_scene(99)]), k=2
    )
    assert hits.ids[0, 0] == 20
    assert (hits.probabilities > 0.5).tolist() == [[True, False], [False, False]]


def test_five_photos(generators):
    photos = Images(
        [
            *map(generators.create_scene, range(4)),
            generators.create_scene(2).crop((20, 20, 230, 170)),
        ]
    )
    index = FusedIndex().train(photos)
    index.add(photos)
    assert index.duplicates() == [[2, 4]]


def test_many_copies_of_one_photo(trained, generators):
    pictures = [compress_jpeg(generators.create_scene(1), 20 + 5 * number) for number in range(12)]
    assert find_groups(trained, [generators.create_scene(0), *pictures]) == [[12, *range(1, 12)]]
    assert find_groups(
        trained, [generators.create_scene(0), *[generators.create_scene(1)] * 70]
    ) == [list(range(1, 71))]


def test_blank_frames_are_no_duplicates(trained):
    rng = np.random.default_rng(0)
    noisy = [Image.fromarray(rng.integers(0, 12, (90, 120, 3), np.uint8)) for _ in range(3)]
    plain = [Image.new("RGB", (120, 90), colour) for colour in ("black", "black", "white", "navy")]
    assert find_groups(trained, noisy + plain) == []


def test_pages_and_screenshots_match_only_their_own_copies(trained, generators):
    pictures = [*map(generators.create_page, range(4)), *map(generators.create_window, range(4))]
    pictures += [generators.create_window(seed, lines=1) for seed in range(10, 14)]
    pictures += [compress_jpeg(pictures[1], 70), pictures[6].resize((640, 360))]
    assert find_groups(trained, pictures) == [[1, 12], [6, 13]]


def test_one_other_number_makes_another_screenshot(trained, generators):
    pictures = [generators.create_window(0) for _ in range(6)]
    for number, picture in enumerate(pictures):
        ImageDraw.Draw(picture).text((500, 500), f"Total: {120 + number}", "black", font_size=14)
    assert find_groups(trained, pictures) == []


def test_shots_between_which_the_subject_moved(trained, generators):
    subject = ImageOps.autocontrast(generators.create_scene(1), 25).resize((50, 90))
    shots = [ImageEnhance.Contrast(generators.create_scene(0)).enhance(0.6) for _ in range(3)]
    for shot, left in zip(shots, (20, 95, 170), strict=True):
        shot.paste(subject, (left, 60))
    assert find_groups(trained, [*shots, compress_jpeg(shots[1])]) == [[1, 3]]


@pytest.mark.usefixtures("few_synthetic_photos")
def test_own_vectors_go_beside_and_answers_stand(photos):
    vectors = np.random.default_rng(0).normal(size=(40, 16))[np.r_[:40, : len(EDITS)]]
    features = {**photos, "model": vectors}
    index = FusedIndex().train(features)
    index.add(features)
    assert index.info()["bits_per_feature"]["model"] > 0
    assert index.search({"model": vectors[30]}, k=1).ids[0, 0] == 30
    index.retrain(pairs=[(0, 40, False), (20, 21, True)])
    assert index.duplicates() == [*GROUPS[1:], [20, 21]]


def test_labels_are_learned_in_place_of_copies(generators):
    colours = ["red", "green", "blue"] * 13
    pictures = [
        ImageOps.colorize(generators.create_scene(n, (60, 45)).convert("L"), "black", colour)
        for n, colour in enumerate(colours)
    ]
    index = FusedIndex(32).train(stored := Images(pictures[:27]), labels=colours[:27])
    index.add(stored)
    assert index.info()["bits_per_feature"]["thumbnail"] == 0
    assert (index.search(Images(pictures[27:]), k=5).ids % 3 == np.arange(12)[:, None] % 3).all()


def test_a_newer_description_is_refused(trained, photos):
    kept = (index := copy(trained)).working_copy
    kept.snapshot = replace(kept.snapshot, layout={"described": {"kind": "images", "version": 3}})
    with pytest.raises(CorruptIndexError, match="newer release"):
        index.add(photos)


def group_files(trained, directory, *, has_metadata=False, radius=None):
    photos = Images(directory)
    index = copy(trained)
    index.add(photos, photos.ids, photos.metadata if has_metadata else None)
    return index.duplicates(radius)


def create_grainy_scene(generators, seed, size=(320, 240)):
    grain = np.random.default_rng(seed).normal(0, 6, (size[1], size[0], 1))
    return Image.fromarray(
        (np.asarray(generators.create_scene(seed, size)) + grain).clip(0, 255).astype("u1")
    )


def create_screenshot(photo, title, background="white"):
    screen = Image.new("RGB", (400, 860), background)
    screen.paste(ImageOps.contain(photo, (400, 600)), (0, 280))
    ImageDraw.Draw(screen).rectangle((0, 0, 400, 70), (235, 235, 240))
    ImageDraw.Draw(screen).text((20, 30), title, "blue", font_size=18)
    return screen


WORSE_COPIES = {
    "thumbnail.png": lambda image: image.reduce(4),
    "enlarged.png": lambda image: image.resize((800, 600)),
    "blocky.bmp": lambda image: image.resize((640, 480), Image.Resampling.NEAREST),
    "enlarged_thumbnail.png": lambda image: image.reduce(3).resize((640, 480)),
    "same_pixels.png": lambda image: image,
    "recompressed.jpg": lambda image: image,
    "converted.webp": lambda image: image,
    "cropped.png": lambda image: image.crop((20, 15, 300, 230)).resize((560, 430)),
    "grey.png": ImageOps.grayscale,
    "bordered.png": lambda image: ImageOps.expand(image, 30, "white"),
    "captioned.png": add_caption,
    "screenshot.png": lambda image: create_screenshot(image, "Photos"),
    "dark_screenshot.png": lambda image: create_screenshot(image, "Photos", "black"),
}


def test_the_original_is_first_among_worse_copies_that_were_added_before_it(
    trained, generators, tmp_path
):
    expected = []
    for seed, (name, edit) in enumerate(WORSE_COPIES.items()):
        original = tmp_path / f"z{seed}.jpg"
        create_grainy_scene(generators, seed).save(original, quality=92)
        with Image.open(original) as image:
            edit(image).save(tmp_path / name)
        expected.append([original.name, name])
    assert sorted(group_files(trained, tmp_path)) == sorted(expected)


@pytest.mark.parametrize("radius", [None, 40])
def test_large_jpegs_are_ranked_by_their_real_detail(trained, generators, tmp_path, radius):
    original = create_grainy_scene(generators, 0, (1760, 1320))
    original.save(tmp_path / "original.jpg", quality=92)
    original.resize((2640, 1980)).save(tmp_path / "enlarged.jpg", quality=92)
    original.resize((1100, 825)).save(tmp_path / "a_reduced.jpg", quality=92)
    assert group_files(trained, tmp_path, has_metadata=True, radius=radius) == [
        ["original.jpg", "a_reduced.jpg", "enlarged.jpg"]
    ]


def test_two_crops_join_through_their_original(trained, generators):
    original = generators.create_scene(0, (480, 360))
    crops = [original.crop((0, 0, 340, 300)), original.crop((140, 60, 480, 360))]
    assert find_groups(trained, [*crops, original]) == [[2, 0, 1]]


def test_screenshots_of_one_photo_beside_different_text_are_not_copies(trained, generators):
    screens = [
        create_screenshot(generators.create_scene(0), title) for title in ("Paid 120", "Refund due")
    ]
    assert find_groups(trained, [*screens, screens[1].copy()]) == [[1, 2]]


def test_identical_files_are_found_whatever_they_show(trained, tmp_path):
    for number in range(60):
        Image.new("RGB", (60, 40), "black").save(tmp_path / f"black{number:02}.png")
    Image.new("RGB", (61, 40), "black").save(tmp_path / "wider.png")
    [group] = group_files(trained, tmp_path)
    assert sorted(group) == [f"black{number:02}.png" for number in range(60)]


def test_all_frames_must_agree(trained, generators, tmp_path):
    first, second, third = (generators.create_scene(seed, (80, 60)) for seed in range(3))
    first.save(tmp_path / "still.png")
    first.save(tmp_path / "pages.tif", save_all=True, append_images=[second])
    first.save(tmp_path / "same.png", save_all=True, append_images=[second])
    first.save(tmp_path / "other.png", save_all=True, append_images=[third])
    assert list(map(sorted, group_files(trained, tmp_path))) == [["pages.tif", "same.png"]]
