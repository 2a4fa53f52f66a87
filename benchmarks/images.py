"""Near-duplicate photos, beside perceptual hashes.

python benchmarks/images.py quality PHOTOS   # a directory of at least 400 different photos
python benchmarks/images.py speed PHOTOS     # 2,000 JPEGs of 12 megapixels, made from those
python benchmarks/images.py scale PHOTOS     # 10,000 and 100,000 small ones
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import imagehash
import numpy as np
import pdqhash
import psutil
from PIL import Image, ImageOps

from fusedindex import FusedIndex, Images
from fusedindex.parallel import get_cpu_count
from photo_edits import EDITS, crop_image
from timing import print_header, print_row

COPIES_PER_EDIT = 25
MAX_PAIRS_PER_TRUE_PAIR = 10  # a threshold that finds more cannot have the best F1

LARGE_SIZE = (4000, 3000)
SMALL_SIZE = (96, 72)
SENSOR_NOISE_LEVELS = 12  # the noise determines the size of a file
POLL_INTERVAL_SECONDS = 0.05

PERCEPTUAL_HASHES = {
    "pHash": lambda image: imagehash.phash(image).hash.ravel(),
    "dHash": lambda image: imagehash.dhash(image).hash.ravel(),
    "PDQ": lambda image: pdqhash.compute(np.asarray(image))[0],
}


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident


def read_image(path):
    with Image.open(path) as image:
        return image.convert("RGB")


def find_groups(source):
    """Return the groups of copies in `source`, a directory or a list of paths, as row numbers."""
    photos = Images(source)
    index = FusedIndex().train(photos)
    index.add(photos, range(len(photos.ids)))
    return index.duplicates()


# Quality


def write_edited_copies(photo_paths, output_directory, rng):
    """Write `COPIES_PER_EDIT` copies for each of `EDITS`, each of a different photo.

    Returns the paths of the photos and then the copies, and each edit's (photo, copy) row pairs.
    """
    paths = list(photo_paths)
    pairs_by_edit = {name: set() for name in EDITS}
    photo_rows = rng.permutation(len(photo_paths)).tolist()
    edit_names = list(EDITS) * COPIES_PER_EDIT
    for photo_row, name in zip(photo_rows, edit_names, strict=False):
        copy_row = len(paths)
        copy_path = output_directory / f"{copy_row}.jpg"
        edited = EDITS[name](read_image(photo_paths[photo_row]), rng)
        edited.convert("RGB").save(copy_path, quality=90)
        paths.append(copy_path)
        pairs_by_edit[name].add((photo_row, copy_row))
    return paths, pairs_by_edit


def compute_f1(found_pairs, true_pairs):
    return 2 * len(found_pairs & true_pairs) / (len(found_pairs) + len(true_pairs))


def find_pairs_at_best_threshold(bits, true_pairs):
    """Return the pairs of (n_photos, n_bits) `bits` within the Hamming radius of best F1."""
    signs = np.array(bits, np.float32) * 2 - 1
    distances = (signs.shape[1] - signs @ signs.T) / 2
    pair_sets = []
    for radius in {distances[pair] for pair in true_pairs}:
        pairs = np.argwhere(np.triu(distances <= radius, 1))
        if len(pairs) < MAX_PAIRS_PER_TRUE_PAIR * len(true_pairs):
            pair_sets.append(set(map(tuple, pairs.tolist())))
    return max(pair_sets, key=lambda pairs: compute_f1(pairs, true_pairs))


def report_quality(photo_paths, scratch_directory, options):
    """Print each method's recall for each edit, and its errors over all of them."""
    rng = np.random.default_rng(options.seed)
    paths, pairs_by_edit = write_edited_copies(photo_paths, scratch_directory, rng)
    true_pairs = set().union(*pairs_by_edit.values())

    our_pairs = {pair for group in find_groups(paths) for pair in combinations(sorted(group), 2)}
    pairs_by_method = {"fusedindex": our_pairs}
    for name, compute_hash in PERCEPTUAL_HASHES.items():
        bits = [compute_hash(read_image(path)) for path in paths]
        pairs_by_method[name] = find_pairs_at_best_threshold(bits, true_pairs)

    print_header("Edit", *pairs_by_method)
    results = pairs_by_method.values()
    for name, edit_pairs in pairs_by_edit.items():
        print_row(name, *(f"{len(edit_pairs & pairs) / len(edit_pairs):.2f}" for pairs in results))
    print_row("False pairs", *(len(pairs - true_pairs) for pairs in results))
    print_row("Missed pairs", *(len(true_pairs - pairs) for pairs in results))
    print_row("F1", *(f"{compute_f1(pairs, true_pairs):.3f}" for pairs in results))


# Speed and scale


def create_mosaic(images, tiles_per_side, size, rng):
    """Return a unique image of `size`, as a grid of random crops of `images`."""
    mosaic = Image.new("RGB", size)
    tile_width = mosaic.width // tiles_per_side
    tile_height = mosaic.height // tiles_per_side
    for row in range(tiles_per_side):
        for column in range(tiles_per_side):
            image = images[rng.integers(len(images))]
            tile = crop_image(image, rng).resize((tile_width, tile_height))
            mosaic.paste(tile, (column * tile_width, row * tile_height))
    return mosaic


def write_large_photos(photo_paths, output_directory, file_count, distinct_count, rng):
    """Return the paths of `file_count` new JPEGs. Those after `distinct_count` are hard links."""
    images = [read_image(path) for path in photo_paths]
    width, height = LARGE_SIZE
    noise = rng.integers(0, SENSOR_NOISE_LEVELS, (height, width, 1), np.uint8)
    paths = [output_directory / f"{number}.jpg" for number in range(file_count)]
    for number, path in enumerate(paths):
        if number < distinct_count:
            mosaic = create_mosaic(images, 4, LARGE_SIZE, rng)
            pixels = np.asarray(mosaic).clip(0, 255 - SENSOR_NOISE_LEVELS) + noise
            Image.fromarray(pixels).save(path, quality=92)
        else:
            path.hardlink_to(paths[number % distinct_count])
    return paths


def measure_deduplication(directory):
    """Return the `ResourceUsage` of `find_groups(directory)` in a separate process."""
    with ProcessPoolExecutor(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        peak_bytes = 0
        start = time.perf_counter()
        job = pool.submit(find_groups, directory)
        while not job.done():
            peak_bytes = max(peak_bytes, worker.memory_info().rss)
            time.sleep(POLL_INTERVAL_SECONDS)
        job.result()
        wall_seconds = time.perf_counter() - start
        cpu_times = worker.cpu_times()
    return ResourceUsage(wall_seconds, cpu_times.user + cpu_times.system, peak_bytes)


def time_phash(path):
    """Return the CPU seconds that pHash takes for the file at `path`."""
    start = time.process_time()
    with Image.open(path) as image:
        imagehash.phash(image)
    return time.process_time() - start


def measure_phash(paths, step):
    """Return the wall and CPU seconds of pHash on all cores, scaled from every `step`-th path."""
    worker_count = get_cpu_count()
    with ProcessPoolExecutor(worker_count) as pool:
        list(pool.map(time_phash, paths[: 2 * worker_count]))  # starts the workers
        start = time.perf_counter()
        cpu_seconds = sum(pool.map(time_phash, paths[::step]))
        wall_seconds = time.perf_counter() - start
    return wall_seconds * step, cpu_seconds * step


def report_speed(photo_paths, scratch_directory, options):
    """Print the time from large files to groups, beside the time that pHash takes to hash them."""
    rng = np.random.default_rng(options.seed)
    paths = write_large_photos(photo_paths, scratch_directory, options.count, options.distinct, rng)
    usage = measure_deduplication(scratch_directory)
    peer_seconds, peer_cpu_seconds = measure_phash(paths, options.peer_step)
    file_megabytes = paths[0].stat().st_size / 1e6
    print(f"{len(paths):,} files of {file_megabytes:.1f} MB, {get_cpu_count()} cores")
    print(
        f"fusedindex {usage.wall_seconds:.1f} s and {usage.peak_bytes / 1e6:.0f} MB; "
        f"imagehash.phash {peer_seconds:.1f} s"
    )
    print(
        f"{peer_seconds / usage.wall_seconds:.2f} times as fast; "
        f"CPU seconds {usage.cpu_seconds:.0f} against {peer_cpu_seconds:.0f}"
    )


def report_scale(photo_paths, scratch_directory, options):
    """Print the time and memory for each of the ascending file counts in `options.sizes`."""
    rng = np.random.default_rng(options.seed)
    side = max(SMALL_SIZE)
    images = [ImageOps.contain(read_image(path), (side, side)) for path in photo_paths]
    written_count = 0
    for file_count in options.sizes:
        for number in range(written_count, file_count):
            create_mosaic(images, 3, SMALL_SIZE, rng).save(scratch_directory / f"{number}.jpg")
        written_count = file_count
        usage = measure_deduplication(scratch_directory)
        print(
            f"{file_count:,} images: {usage.wall_seconds:.1f} s, {usage.cpu_seconds:.0f} CPU s, "
            f"{usage.peak_bytes / 1e6:.0f} MB",
            flush=True,
        )


REPORTS = {"quality": report_quality, "speed": report_speed, "scale": report_scale}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=REPORTS)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000, help="of large files")
    parser.add_argument("--distinct", type=int, default=2000, help="the others are links to these")
    parser.add_argument("--peer-step", type=int, default=1, help="time pHash on every n-th file")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    photo_paths = sorted(options.photos.glob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch_path:
        REPORTS[options.report](photo_paths, Path(scratch_path), options)


if __name__ == "__main__":
    main()
