"""Photos as people have them. Each is compared with the plain picture that it should show."""

import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fusedindex import Images, InputError
from fusedindex.images import thumbnails


def read_luminance(source):
    return thumbnails.get_luminance(Images(source)["thumbnail"][:])[0]


def assert_shows(source, expected, within=2):
    assert np.abs(read_luminance(source) - read_luminance(expected)).mean() < within


@pytest.mark.parametrize(
    "suffix", ["JPG", "png", "webp", "tiff", "bmp", "ppm", "gif", "avif", "jp2"]
)
def test_formats(tmp_path, generators, suffix):
    generators.create_scene(0).save(tmp_path / f"photo.{suffix}")
    assert_shows(tmp_path, generators.create_scene(0))


def test_heic(tmp_path, generators):
    pillow_heif.from_pillow(generators.create_scene(0)).save(tmp_path / "photo.HEIC")
    assert_shows(tmp_path, generators.create_scene(0))


@pytest.mark.parametrize("suffix", ["jpg", "tiff", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, generators, orientation, suffix):
    picture = generators.create_scene(0)
    picture.getexif()[0x0112] = orientation
    picture.save(tmp_path / f"photo.{suffix}", exif=picture.getexif())
    assert_shows(tmp_path, ImageOps.exif_transpose(picture))


def test_a_large_jpeg(tmp_path, generators):
    generators.create_scene(0).resize((2800, 2100)).save(tmp_path / "photo.jpg")
    assert_shows(tmp_path, generators.create_scene(0))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("LAB", "tiff")]
)
def test_modes(tmp_path, generators, mode, suffix):
    generators.create_scene(0).convert(mode).save(tmp_path / f"photo.{suffix}")
    assert_shows(tmp_path, generators.create_scene(0))


@pytest.mark.parametrize(
    ("kind", "white", "suffix"), [("u2", 65535, "png"), ("u2", 4095, "tiff"), ("f4", 1, "tiff")]
)
def test_more_than_eight_bits(tmp_path, generators, kind, white, suffix):
    levels = np.asarray(generators.create_scene(0).convert("L")) / 255 * white
    Image.fromarray(levels.astype(kind)).save(tmp_path / f"photo.{suffix}")
    assert_shows(tmp_path, generators.create_scene(0))


def test_what_is_transparent_is_white(tmp_path, generators):
    picture, expected = generators.create_scene(0).convert("RGBA"), generators.create_scene(0)
    picture.paste((0, 0, 0, 0), (50, 50, 150, 120))
    expected.paste("white", (50, 50, 150, 120))
    picture.save(tmp_path / "photo.png")
    assert_shows(tmp_path, expected, 0.1)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_is_its_first_frame(tmp_path, generators, suffix):
    generators.create_scene(0).save(
        tmp_path / f"film.{suffix}", save_all=True, append_images=[generators.create_scene(1)]
    )
    assert_shows(tmp_path, generators.create_scene(0))


def test_borders_are_left_out(generators):
    framed = ImageOps.expand(
        ImageOps.expand(generators.create_scene(0), (0, 30), "black"), 12, "white"
    )
    assert_shows(framed, generators.create_scene(0), 0.1)


@given(
    st.integers(1, 40),
    st.sampled_from([1, 2, 3, 9, 700]),
    st.sampled_from(["1", "LA", "RGB", "I"]),
    st.booleans(),
)
def test_any_size(width, height, mode, turned):
    picture = Image.new(mode, (height, width) if turned else (width, height))
    for feature in Images(picture).values():
        assert np.isfinite(feature[:]).all()
        assert feature[:].shape == feature.shape


def create_png_header(side):
    def create_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + create_chunk(header) + create_chunk(b"IDAT" + zlib.compress(b"\0"))
    )


def test_bad_files_are_named_and_cost_nothing_else(tmp_path, generators):
    generators.create_scene(0).save(good := tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:2000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "prose.gif").write_text("no picture")
    (tmp_path / "huge.png").write_bytes(create_png_header(12_000))
    (tmp_path / "vast.png").write_bytes(create_png_header(60_000))
    with pytest.warns(Warning) as caught:
        photos = Images(tmp_path)
    assert photos.ids.tolist() == ["good.jpg"]
    assert sorted(photos.skipped) == ["cut.jpg", "empty.png", "huge.png", "prose.gif", "vast.png"]
    assert "144,000,000 pixels" in photos.skipped["huge.png"]
    assert "'cut.jpg'" in str(caught[-1].message)


@pytest.mark.filterwarnings("ignore:skipped")
def test_finding(tmp_path, generators):
    for name in ("b/deep/2.JPEG", "a.png", "b/1.jpg", ".hidden/3.jpg", "b/._1.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        generators.create_scene(0, (20, 20)).save(tmp_path / name)
    (tmp_path / "b/notes.txt").write_text("in between")
    with pytest.warns(UserWarning, match="skipped 3"):
        photos = Images(tmp_path)
    assert photos.ids.tolist() == ["a.png", "b/1.jpg", "b/deep/2.JPEG"]
    assert sorted(photos.skipped) == [".hidden", "b/._1.jpg", "b/notes.txt"]
    assert photos.metadata["file_bytes"][0] == (tmp_path / "a.png").stat().st_size
    overlapping = Images([tmp_path / "b", tmp_path / "b/deep"]).ids.tolist()
    assert overlapping == [(tmp_path / name).as_posix() for name in ("b/1.jpg", "b/deep/2.JPEG")]
    assert Images([generators.create_scene(0), generators.create_scene(1)]).ids.tolist() == [0, 1]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege, and there are no pipes")
def test_a_link_is_no_copy_and_a_pipe_no_photo(tmp_path, generators):
    generators.create_scene(0).save(tmp_path / "real.jpg")
    (tmp_path / "link.jpg").symlink_to("real.jpg")
    (tmp_path / "circle").symlink_to(".")
    (tmp_path / "broken.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.warns(UserWarning, match="skipped 4"):
        assert Images(tmp_path).ids.tolist() == ["real.jpg"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (".", "found no photos"),
        ([], "found no photos"),
        ("gone", "does not exist"),
        (3, "expected a directory"),
        ([3], "expected all paths"),
    ],
)
def test_refusals(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        Images(source)


@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 2.5), (0, 0.02), (1000, 10), (-400, 300), (0, 1e9)]
)
def test_floats_of_any_range_keep_their_picture(tmp_path, generators, offset, scale):
    values = offset + scale * np.asarray(generators.create_scene(0).convert("L"), np.float32) / 255
    values[0, :2] = np.nan, -9999
    Image.fromarray(values).save(tmp_path / "depth.tif")
    assert (
        np.corrcoef(
            read_luminance(tmp_path).ravel(), read_luminance(generators.create_scene(0)).ravel()
        )[0, 1]
        > 0.97
    )


@pytest.mark.parametrize("other_tone", [0, 128, 255])
def test_white_shapes_on_transparency_stay_visible(other_tone):
    logo = Image.new("RGBA", (96, 96))
    logo.paste("white", (10, 10, 30, 30))
    logo.paste((other_tone,) * 3, (60, 50, 80, 90))
    luminance = read_luminance(logo)
    backdrop = luminance[40, 5]
    assert abs(luminance[10, 10] - backdrop) > 100
    assert abs(luminance[35, 35] - backdrop) > 100


def test_every_file_is_read_or_reported(tmp_path, generators):
    generators.create_scene(0).save(tmp_path / "no_suffix", "JPEG")
    generators.create_scene(0).save(tmp_path / "camera.NEF", "TIFF")
    generators.create_scene(0).save(tmp_path / "preview.tif", tiffinfo={254: 1})
    (tmp_path / "clip.mp4").write_bytes(b"video")
    with pytest.warns(UserWarning, match="skipped 3"):
        photos = Images(tmp_path)
    assert photos.ids.tolist() == ["no_suffix"]
    assert "RAW" in photos.skipped["camera.NEF"]
    assert "RAW" in photos.skipped["preview.tif"]
    assert "suffix" in photos.skipped["clip.mp4"]
    with pytest.raises(InputError, match="RAW"):
        Images(tmp_path / "camera.NEF")
