"""Kill a writer, fill its disk and flip bits in its files, while a reader checks every state.

    python tests/storage/fault_run.py --kills 200 --full-disks 20 --flips 500

`--small-disk DIRECTORY` names a file system of a few megabytes, which is then really filled.
Otherwise a file size limit simulates a full disk. Windows has no such limit: pass `--full-disks 0`.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np

from fusedindex import CorruptIndexError, FusedIndex, StorageError

IS_WINDOWS = os.name == "nt"
PROCESS_CONTEXT = multiprocessing.get_context("spawn" if IS_WINDOWS else "fork")
BATCH_SIZE = 300
RETAINED_BATCH_COUNT = 12
COMPACT_INTERVAL = 4  # steps
RETRAIN_INTERVAL = 7  # steps
# Relative to the duration of a save, so that most kills interrupt one on any machine.
MAX_KILL_DELAY = 1.3
POLL_INTERVAL_SECONDS = 0.0005


@lru_cache(4 * RETAINED_BATCH_COUNT)
def make_features(step):
    return np.random.default_rng(step).normal(size=(BATCH_SIZE, 4))


@lru_cache(4 * RETAINED_BATCH_COUNT)
def make_ids(step):
    return [f"{step}/{row}" for row in range(BATCH_SIZE)]


def get_bit_count(step):
    return 64 + 8 * (step // RETRAIN_INTERVAL % 2)


def apply_step(index):
    """Add a batch, patch the previous one, remove an old one, and periodically compact and retrain.

    Return the step number.
    """
    step = index.notes["step"] = index.notes.get("step", 0) + 1
    index.add(make_features(step), make_ids(step), {"step": step})
    index.remember(pairs=[(*make_ids(step)[:2], None)])
    if step > 1:
        index.set_metadata(make_ids(step - 1), {"step": 1 - step})
    if step > RETAINED_BATCH_COUNT:
        index.remove(make_ids(step - RETAINED_BATCH_COUNT))
    if step % COMPACT_INTERVAL == 0:
        index.compact()
    if step % RETRAIN_INTERVAL == 0:
        index.retrain(n_bits=get_bit_count(step))
    return step


def verify_state(index):
    """Assert that `index` is exactly the result of its last step, and return that step."""
    last_step = index.notes["step"]
    steps = range(max(1, last_step - RETAINED_BATCH_COUNT + 1), last_step + 1)
    features = np.concatenate([make_features(step) for step in steps])
    ids = np.array([item_id for step in steps for item_id in make_ids(step)])
    step_values = [step if step == last_step else -step for step in steps]
    assert index.ids().tolist() == ids.tolist()
    assert index.metadata()["step"] == np.repeat(step_values, BATCH_SIZE).tolist()
    assert len(index.working_copy.snapshot.label_store.pairs) == len(steps)

    stored_features, codes = index.features()["feature"], index.codes()
    assert np.allclose(stored_features, features, rtol=0, atol=1e-3)
    # Each code comes from the current encoder, applied to the original or the stored values.
    assert codes.shape[1] == get_bit_count(last_step) // 8
    matches_original = (codes == index.encode(features)).all(axis=1)
    matches_stored = (codes == index.encode(stored_features)).all(axis=1)
    assert (matches_original | matches_stored).all()

    query = index.encode(make_features(0)[last_step % BATCH_SIZE])
    distances = np.unpackbits(codes ^ query, axis=1).sum(axis=1)
    expected_rows = np.argsort(distances, kind="stable")[:10]
    hits = index.search_codes(query)
    assert hits.ids[0].tolist() == ids[expected_rows].tolist()
    assert hits.distances[0].tolist() == distances[expected_rows].tolist()
    return last_step


def run_writer(directory, acknowledged_step, save_seconds):
    """Commit steps forever. `save_seconds` is the previous save's duration during a save, or 0."""
    index = FusedIndex.load(directory)
    duration = 0
    while True:
        step = apply_step(index)
        save_seconds.value = duration
        start_time = time.perf_counter()
        index.save()
        save_seconds.value = 0
        duration = time.perf_counter() - start_time
        acknowledged_step.value = step


def run_reader(directory, should_stop, read_count, is_flipping):
    """Verify a refreshed and a newly loaded index in turn, until `should_stop`."""
    index = FusedIndex.load(directory)
    previous_step = 0
    while not should_stop.value:
        try:
            index.refresh()
            step = verify_state(FusedIndex.load(directory) if read_count.value % 2 else index)
        except CorruptIndexError:
            assert is_flipping.value
            continue
        assert step >= previous_step, "a commit was lost"
        previous_step = step
        read_count.value += 1


def has_unreferenced_files(directory, index):
    names = {path.name for path in directory.iterdir()} - {"manifest.json", "writer.lock"}
    return len(names) > index.info()["segments"] + 2  # the encoder and the label store


def kill_writer(directory, rng):
    acknowledged_step = PROCESS_CONTEXT.RawValue("q", 0)
    save_seconds = PROCESS_CONTEXT.RawValue("d", 0)
    writer = PROCESS_CONTEXT.Process(
        target=run_writer, args=(directory, acknowledged_step, save_seconds)
    )
    writer.start()
    while not (duration := save_seconds.value):
        assert writer.is_alive()
        time.sleep(POLL_INTERVAL_SECONDS)
    time.sleep(rng.uniform(0, MAX_KILL_DELAY * duration))
    writer.kill()
    writer.join()
    assert writer.exitcode < 0  # ended by the signal, not by an exception
    index = FusedIndex.load(directory)
    assert verify_state(index) - acknowledged_step.value in (0, 1), "an acknowledged commit is lost"
    if has_unreferenced_files(directory, index):
        return "kills during a save"
    return "kills between saves"


@contextmanager
def limit_free_space(directory, free_bytes, is_small_disk):
    if is_small_disk:
        filler_path = directory.parent / "filler"
        with filler_path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(directory).free - free_bytes)
        yield
        filler_path.unlink()
    else:
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, hard_limit))
        yield
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def fill_disk(directory, rng, is_small_disk):
    index = FusedIndex.load(directory)
    save_error = None
    while not save_error:
        step = apply_step(index)
        free_bytes = rng.randrange(2 ** rng.randrange(10, 18))
        with limit_free_space(directory, free_bytes, is_small_disk):
            try:
                index.save()
            except StorageError as error:
                save_error = error
    assert "No space left" in str(save_error) or "too large" in str(save_error), save_error
    assert verify_state(FusedIndex.load(directory)) == step - 1
    index.save()  # the in-memory state is intact too
    assert verify_state(FusedIndex.load(directory)) == step
    return "full disks reported"


def flip_bit(directory, rng):
    path = rng.choice(sorted([*directory.glob("*.h5"), directory / "manifest.json"]))
    original = path.read_bytes()
    corrupted = bytearray(original)
    corrupted[rng.randrange(len(corrupted))] ^= 1 << rng.randrange(8)
    replace_file(path, corrupted)
    try:
        verify_state(FusedIndex.load(directory))
        outcome = "flips without effect"
    except CorruptIndexError as error:
        assert path.name in str(error), error
        outcome = "flips detected"
    replace_file(path, original)
    return outcome


def replace_file(path, content):
    temporary_path = path.with_name("replacement")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def run_faults(directory, options):
    """Inject the faults that `options` requests, and return the count of each outcome."""
    rng = random.Random(options.seed)
    with FusedIndex(64, "lsh", keep_features=True).train(make_features(0)) as index:
        apply_step(index)
        index.save(directory)
    should_stop, read_count, is_flipping = (PROCESS_CONTEXT.RawValue("q", 0) for _ in range(3))
    reader = PROCESS_CONTEXT.Process(
        target=run_reader, args=(directory, should_stop, read_count, is_flipping), daemon=True
    )
    reader.start()

    outcomes = Counter(kill_writer(directory, rng) for _ in range(options.kills))
    for _ in range(options.full_disks):
        outcomes[fill_disk(directory, rng, options.small_disk)] += 1
    if IS_WINDOWS:  # which cannot delete or replace a file that the reader maps
        should_stop.value = True
        reader.join()
    with FusedIndex.edit(directory) as index:
        apply_step(index)
    assert not has_unreferenced_files(directory, index), "a commit left unreferenced files"
    index.close()

    is_flipping.value = True
    outcomes.update(flip_bit(directory, rng) for _ in range(options.flips))
    should_stop.value = True
    reader.join()
    assert reader.exitcode == 0 and read_count.value, "the reader failed"
    commit_count = verify_state(FusedIndex.load(directory))
    return {**outcomes, "commits": commit_count, "states read": read_count.value}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 200, "full-disks": 20, "flips": 500, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.small_disk) as temporary_directory:
        for outcome, count in run_faults(Path(temporary_directory) / "index", options).items():
            print(f"{count:6} {outcome}")


if __name__ == "__main__":
    main()
