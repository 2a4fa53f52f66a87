import numpy as np
import pytest
from PIL import Image

from fusedindex import Images
from fusedindex.images.descriptors import DESCRIPTORS


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_blind_to_turns_and_mirrors_but_not_to_the_picture(generators, name):
    picture = generators.create_scene(0, (192, 192))
    values = Images(
        [picture, *map(picture.transpose, Image.Transpose), generators.create_scene(1)]
    )[name][:]
    distances = np.linalg.norm(values - values[0], axis=1)
    assert distances[:-1].max() < 0.1 * distances[-1]


def test_the_same_in_any_batch(generators):
    for feature in Images([generators.create_scene(seed, (60, 40)) for seed in range(70)]).values():
        assert np.array_equal(feature[:], [feature[row] for row in range(70)])


VERSION_1 = {
    "layout": (100, 0.97632, 7.6882),
    "gradients": (288, 0.74883, -20.768),
    "rings": (248, 0.033277, 1.2589),
    "colour": (72, 0.70183, 6.4354),
    "palette": (108, 0.058057, 1.0961),
    "tints": (81, 0.11213, 1.3368),
    "thumbnail": (3312, 121.31, -4313.8),
}


def test_version_1_describes_as_it_always_has():
    """Saved indexes rely on it. If this fails, add a version and keep the old one."""
    y, x, band = np.indices((300, 400, 3))
    levels = (x * x // (90 + 40 * band) + y * y // 130 + x * y // 200) % 256
    levels[:20] = 0
    photos = Images(Image.fromarray(levels.astype(np.uint8)))
    found = {}
    for name, feature in photos.items():
        description = {"kind": "images", "version": 1}
        assert feature.conform_to(description).description == description
        values = feature.conform_to(description)[0].astype(float)
        found[name] = len(values), values.mean(), values @ np.cos(np.arange(len(values)) ** 2)
    assert found == {name: pytest.approx(pinned, 0.005) for name, pinned in VERSION_1.items()}
