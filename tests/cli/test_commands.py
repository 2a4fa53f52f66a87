"""Each command against the library, or against brute force."""

import json
from datetime import UTC, datetime
from pathlib import Path

import faiss
import numpy as np
import pandas as pd
import pytest

from fusedindex import FusedIndex, distributed, read_features

FEATURE_OPTIONS = "-f text.csv -f image.npy"


def compute_distances(index, codes):
    return np.bitwise_count(codes[:, None] ^ index.codes()).sum(axis=2)


def test_build_gives_the_librarys_codes(shop):
    index = FusedIndex(32, "fusion").train(shop, labels=np.arange(60) % 3)
    np.testing.assert_array_equal(FusedIndex.load("shop").codes(), index.encode(shop))


def test_search_equals_brute_force_in_any_batches(run, shop, monkeypatch):
    monkeypatch.setattr("fusedindex_cli.search._MAX_BATCH_QUERIES", 7)
    index = FusedIndex.load("shop")
    distances = compute_distances(index, index.encode(shop))
    assert run(f"search shop {FEATURE_OPTIONS} -k 3 --format jsonl").records == [
        {
            "query": f"{query:03}", "rank": rank, "id": f"{row:03}",
            "distance": distances[query, row],
            "brand": ["acme", "zed"][row % 2], "price": row * 1.5, "new": row % 3 == 0,
        }
        for query in range(60)
        for rank, row in enumerate(distances[query].argsort(kind="stable")[:3], 1)
    ]  # fmt: skip
    radius_hits = run(f"search shop {FEATURE_OPTIONS} --radius 2 --format jsonl").records
    assert sorted((int(hit["query"]), int(hit["id"])) for hit in radius_hits) == [
        tuple(pair) for pair in np.argwhere(distances <= 2)
    ]


def test_a_query_may_lack_features_and_be_rescored(run, shop):
    hits = FusedIndex.load("shop").search({"image": shop["image"]}, k=2, rescore=True)
    records = run("search shop -f image.npy -k 2 --rescore --format jsonl").records
    assert [hit["id"] for hit in records] == hits.ids.ravel().tolist()
    assert [hit["score"] for hit in records] == pytest.approx(hits.scores.ravel(), abs=1e-5)


@pytest.mark.parametrize(
    ("conditions", "expected_rows"),
    [
        ("brand=zed price<=7.5", [1, 3, 5]),
        ("price=3 price=6.0 price=0", [2, 4]),
        ("new=true brand!=acme price>=50 price<80", [39, 45, 51]),
        ("brand=", []),
    ],
)
def test_where_filters_the_hits(run, shop, conditions, expected_rows):
    options = " ".join(f"--where '{condition}'" for condition in conditions.split())
    hits = run(f"search shop --id 000 -k 99 --recall 0.9 {options} --format jsonl").records
    assert sorted(int(hit["id"]) for hit in hits) == expected_rows


def test_train_add_upsert_remove_compact(run, shop):
    run(f"train new {FEATURE_OPTIONS} --id-column sku --label-column -1 --bits 32 --method fusion")
    assert len(FusedIndex.load("new")) == 0
    run(f"add new {FEATURE_OPTIONS}")
    assert "000" in run(f"add new {FEATURE_OPTIONS}", ok=False).err
    run(f"add new {FEATURE_OPTIONS} --upsert --metadata about.csv")
    Path("removed.txt").write_text("007\n008\n")
    assert "Removed 3 items" in run("remove new 001 --ids removed.txt").err
    run("remove new 002 999", ok=False)
    run("compact new")
    run("verify new")
    expected = [
        record
        for record in run("export shop --format jsonl").records
        if record["id"] not in ("001", "007", "008")
    ]
    assert run("export new --format jsonl").records == expected


def test_adding_items_with_a_missing_feature_requires_allow_missing(run, shop):
    Path("more.txt").write_text("\n".join(f"m{row}" for row in range(60)))
    assert "--allow-missing" in run("add shop -f image.npy --ids more.txt", ok=False).err
    assert "holds 120" in run("add shop -f image.npy --ids more.txt --allow-missing").err


@pytest.mark.parametrize("fault", ["nan", "interrupt"])
def test_a_failed_add_leaves_the_index_unchanged(run, shop, fault, monkeypatch):
    before = {path: path.read_bytes() for path in Path("shop").iterdir()}
    np.save("image.npy", np.vstack([shop["image"][:-1], [np.nan] * 4]))
    if fault == "interrupt":

        def raise_interrupt(*_):
            raise KeyboardInterrupt

        monkeypatch.setattr("fusedindex.io.sources.FileSource._read_rows", raise_interrupt)
    assert run(f"add shop {FEATURE_OPTIONS} --upsert", ok=False).status == (
        1 if fault == "nan" else 130
    )
    assert {path: path.read_bytes() for path in Path("shop").iterdir()} == before


def test_build_rejects_an_existing_index_before_reading_input(run, shop):
    assert "overwrite" in run("build shop -f absent.npy", ok=False).err
    assert "unsupervised" in run("build shop -f image.npy --method lsh --bits 8 --overwrite").err
    assert json.loads(run("info shop --format json").out)["features"] == {"image": 4}


def test_build_rejects_a_file_with_unrequested_labels(run, shop):
    np.savez("all.npz", **shop, labels=np.arange(60) % 3)
    assert "--labels all.npz" in run("build new -f all.npz", ok=False).err
    run("build new -f all.npz:text,image --method lsh --bits 8")


def test_duplicates_lists_groups_pairs_and_redundant_ids(run):
    codes = np.array([[0], [255], [1], [254], [15], [0]], np.uint8)
    FusedIndex.from_codes(codes, list("abcdef")).save("codes")
    groups = run("duplicates codes --radius 1 --format jsonl").records
    members = {number: {row["id"] for row in groups if row["group"] == number} for number in (1, 2)}
    assert sorted(members.values(), key=len) == [set("bd"), set("acf")]
    assert run("duplicates codes --radius 0 --pairs --format csv").out == "a,b,distance\na,f,0\n"
    assert "radius" in run("duplicates codes", ok=False).err
    Path("drop.jsonl").write_text(run("duplicates codes --radius 1 --drop --format jsonl").out)
    run("remove codes --ids drop.jsonl")
    kept_ids = {row["id"] for row in groups if row["keep"]}
    assert set(FusedIndex.load("codes").ids()) == kept_ids | {"e"}


def test_evaluate_uses_the_saved_label_column(run, shop):
    report = FusedIndex.load("shop").evaluate(shop, labels=np.arange(60) % 3)
    assert json.loads(run(f"evaluate shop {FEATURE_OPTIONS} --format json").out) == report.to_dict()
    output = run(f"evaluate shop {FEATURE_OPTIONS} -q text.csv --plot report.png").out
    assert "mean average precision" in output
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")


def test_compare_prints_a_row_for_each_run(run, shop):
    line = f"compare {FEATURE_OPTIONS} --label-column kind --method lsh --method fusion --bits 16"
    rows = run(f"{line} --format jsonl").records
    assert [row["method"] for row in rows] == ["lsh", "fusion", "lsh", "lsh", "float cosine"]
    assert f"{rows[1]['mean_average_precision']:.4f}" in run(line).out.splitlines()[2]


def test_export_writes_arrays_and_faiss_indexes(run, shop):
    index = FusedIndex.load("shop")
    run("export shop -o a.npz")
    run("export shop -o a.faiss")
    assert np.load("a.npz")["ids"].tolist() == index.ids().tolist()
    np.testing.assert_array_equal(
        faiss.read_index_binary("a.faiss").reconstruct_n(0, 60), index.codes()
    )
    assert run("export shop --format jsonl").records[5]["code"] == index.codes()[5].tobytes().hex()
    assert "--overwrite" in run("export shop -o a.npz", ok=False).err


def test_verify_detects_a_flipped_bit(run, shop):
    largest_file = max(Path("shop").glob("*.h5"), key=lambda path: path.stat().st_size)
    data = bytearray(largest_file.read_bytes())
    data[-9] ^= 1
    largest_file.write_bytes(data)
    assert largest_file.name in run("verify shop", ok=False).err


def test_the_demos_fused_code_beats_each_single_feature(run):
    lines = run("demo digits").out.splitlines()
    *single_scores, fused_score = (
        float(line.split()[-1]) for line in lines if "alone" in line or "fused " in line
    )
    assert len(single_scores) == 4
    assert fused_score > max(single_scores)
    assert len(FusedIndex.load("digits")) == 1200


def test_a_cluster_gives_the_results_of_one_machine(run, shop, scheduler_address):
    cluster_option = f"--cluster {scheduler_address}"
    options = "--id-column sku --label-column kind --metadata about.csv --bits 32 --method fusion"
    run(f"build remote {FEATURE_OPTIONS} {options} {cluster_option}")
    assert FusedIndex.load("remote").info()["layout"] == FusedIndex.load("shop").info()["layout"]

    frame = pd.read_csv(
        "text.csv", dtype={"sku": str}, converters=dict.fromkeys(range(1, 7), float)
    )
    with distributed.connect(scheduler_address) as client:
        features = {"text": frame.iloc[:, ::-1], "image": shop["image"]}
        distributed.add(client, "remote", features, upsert=True)
    assert (FusedIndex.load("remote").codes() == FusedIndex.load("shop").codes()).all()

    run(f"add remote {FEATURE_OPTIONS} --upsert --metadata about.csv {cluster_option}")
    query = f"{FEATURE_OPTIONS} -k 3 --where brand=zed --format csv"
    assert run(f"search remote {query} {cluster_option}").out == run(f"search shop {query}").out


@pytest.fixture
def typed_index(run):
    """The index `typed`, whose ids need escaping and whose metadata has every column type."""
    ids = ["-dQw4w9", "'=x", "007", "a,b", "c;d", "id"]
    metadata = {
        "id": range(6),
        "price": np.array([19.99, 5, 1200, 7, 8, 9], np.float32),
        "note": ["=1+1", "this or that", None, "@x", "'-1", "a\nb"],
        "day": np.arange("2024-01-01", "2024-01-07", dtype="M8[D]"),
        "seen": datetime(2024, 1, 3, 22, 30, tzinfo=UTC),
        "tags": [["red", "a, b"], ["red"], [], None, ["猫"], ['"']],
    }
    FusedIndex.from_codes(["00ff00aa"] * 6, ids, metadata).save("typed")
    return FusedIndex.load("typed")


@pytest.mark.parametrize("output_format", ["csv", "json", "jsonl"])
def test_an_export_builds_the_same_index(run, typed_index, output_format):
    Path(name := f"items.{output_format}").write_bytes(
        run(f"export typed --format {output_format}").out.encode()
    )
    run(f"build again -f {name} --metadata {name}")
    rebuilt = FusedIndex.load("again")
    assert (rebuilt.ids().tolist(), rebuilt.metadata()) == (
        typed_index.ids().tolist(),
        typed_index.metadata(),
    )
    np.testing.assert_array_equal(rebuilt.codes(), typed_index.codes())


@pytest.mark.parametrize("output_format", ["table", "csv", "json", "jsonl"])
def test_the_ids_to_drop_can_be_removed(run, typed_index, output_format):
    with FusedIndex.edit("typed") as index:
        index.add_codes(typed_index.codes()[:1], ["first"])
        index.add_codes(typed_index.codes(), typed_index.ids(), upsert=True)
    name = f"drop.{output_format.replace('table', 'txt')}"
    Path(name).write_bytes(
        run(f"duplicates typed --radius 0 --drop --format {output_format}").out.encode()
    )
    run(f"remove typed --ids {name}")
    assert FusedIndex.load("typed").ids().tolist() == ["first"]
    Path(name).write_bytes(
        run(f"duplicates typed --radius 0 --drop --format {output_format}").out.encode()
    )
    assert "Removed 0 items" in run(f"remove typed --ids {name}").err


def test_printed_duplicate_pairs_are_read_as_matches(run, shop):
    listed = run("duplicates shop --radius 1 --pairs --format csv").out
    Path("pairs.csv").write_bytes(listed.encode())
    pairs = read_features("text.csv", pairs="pairs.csv").pairs
    assert pairs.shape == (len(listed.splitlines()) - 1, 2)


def test_search_prints_the_arrow_table_of_the_hits(run, typed_index):
    table = typed_index.neighbors(["007", "id"], 3).to_arrow().to_pylist()
    printed = run("search typed --id 007 --id id -k 3 --format jsonl").records
    assert printed == json.loads(json.dumps(table, default=lambda value: value.isoformat()))


@pytest.mark.parametrize(
    ("conditions", "expected_rows"),
    [
        (["price>=19.99"], [0, 2]),
        (["price>$1,000.00"], [2]),
        (["day<=2024-01-02"], [0, 1]),
        (["day>4 Jan 2024", "seen=2024-01-04T00:30+02:00"], [4, 5]),
        (["tags=red"], [0, 1]),
        (["tags=猫 or price<6 OR day=2024-01-01", "price<10"], [1, 4]),
        (["note=this or that"], [1]),
        (['[{"tags": "a, b"}, {"price": {">": 100}}]'], [0, 2]),
    ],
)
def test_where_parses_values_by_column_type(run, typed_index, conditions, expected_rows):
    Path("q.txt").write_text("00ff00aa\n", encoding="utf-8")
    options = " ".join(f"--where '{condition}'" for condition in conditions)
    hits = run(f"search typed -f q.txt {options} --format jsonl").records
    assert [hit["metadata.id"] for hit in hits] == expected_rows


def test_perceptual_hashes_and_exported_arrays_are_ready_codes(run):
    hashes = ["3949031297336799", "439f23d768a78b6e", "0f8731625c620ce3"]
    rows = "".join(f"p{row}.jpg,{code},{row}\n" for row, code in enumerate(hashes))
    Path("a.csv").write_text(f"filename,phash,width\n{rows}", encoding="utf-8")
    Path("b.csv").write_text(f"filename,bits\nq.jpg,{hashes[0]}\n", encoding="utf-8")
    run("build photos -f a.csv")
    run("add photos -f b.csv")
    run("export photos -o codes.npz")
    run("build again -f codes.npz")
    assert FusedIndex.load("again").codes().tobytes().hex() == "".join(hashes + hashes[:1])
    assert "ready codes" in run("train new -f a.csv", ok=False).err
    np.save("wide.npy", np.array([1, 2**63], np.uint64))
    run("build wide -f wide.npy --codes")
    assert run("duplicates wide --radius 2 --pairs --format csv").out.split()[1] == "0,1,2"
