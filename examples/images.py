"""Find the copies in a directory of photos, and what looks most like the first one.

python examples/images.py PHOTOS
python examples/images.py            # draws its own pictures
"""

import sys

from PIL import Image

from fusedindex import FusedIndex, Images

drawn = [Image.effect_mandelbrot((240, 180), (x, 0.6, x + 0.2, 0.75), 90) for x in (-0.6, -0.4, 0)]
photos = Images(sys.argv[1] if sys.argv[1:] else [*drawn, drawn[0].rotate(90, expand=True)])

index = FusedIndex().train(photos)
index.add(photos, photos.ids, photos.metadata)
index.save("images.fidx", overwrite=True)

print("Copies:", *index.duplicates(), sep="\n  ")
print(f"Most like {photos.ids[0]}:", *index.neighbors(photos.ids[:1], k=5).ids[0], sep="\n  ")
