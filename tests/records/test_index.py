"""An index of records supports the same operations as any other."""

import numpy as np
import pandas as pd
import pytest

from fusedindex import FusedIndex, InputError, Records, link


def select_rows(table, rows):
    return {name: column[rows] for name, column in table.items()}


def test_a_saved_index_answers_each_query_as_in_any_batch(two_tables, two_table_links, tmp_path):
    left, right, matches = two_tables
    index = two_table_links.index
    index.save(tmp_path / "right")
    hits, loaded = index.search(Records(left), k=3), FusedIndex.load(tmp_path / "right")
    assert (
        np.mean([hits.ids[a, 0] == b and hits.probabilities[a, 0] > 0.5 for a, b in matches]) > 0.97
    )
    assert (np.delete(hits.probabilities[:, 0], [a for a, _ in matches]) > 0.5).mean() < 0.02
    for row in (0, 170, 299):
        shuffled = {name.upper(): [left[name][row]] for name in reversed(left)}
        single = loaded.search(Records(shuffled), k=3)
        assert np.array_equal(single.ids[0], hits.ids[row])
        assert np.array_equal(single.scores[0], hits.scores[row])
    assert hits.to_arrow()["last"].to_pylist() == right["last"][hits.ids.ravel()].tolist()
    assert np.array_equal(loaded.encode(loaded.features()), loaded.codes())
    assert loaded.duplicates() == []
    loaded.verify()


def test_a_few_words_find_their_record(two_tables):
    left = two_tables[0]
    index = FusedIndex().train(records := Records(left))
    index.add(records)
    words = [f"{town} {last} please" for town, last in zip(left["town"], left["last"], strict=True)]
    assert (index.search(Records({"query": words})).ids[:, 0] == np.arange(300)).mean() > 0.9
    assert (index.n_bits, FusedIndex(64).train(records).n_bits) == (1024, 64)


def test_new_records_join_the_groups(one_table, synthetic):
    table, _ = one_table
    links = link(table)
    index, group = links.index, links.groups[0]
    index.add(Records(select_rows(table, [group[1]])))
    index.add(Records(synthetic.generate_people(1, np.random.default_rng(9))))
    assert index.duplicates() == [[*group, 300], *links.groups[1:]]
    index.remove([group[0]])
    index.remember(pairs=[(300, 301, True)])
    assert [300, 301] in [members[-2:] for members in index.duplicates()]
    assert (300, 301) in [pair[:2] for pair in index.duplicate_pairs()]


@pytest.mark.parametrize("is_linked", [False, True])
def test_retraining_keeps_what_was_learned(one_table, two_tables, is_linked):
    table, entities = one_table
    index = (link(select_rows(table, slice(100)), table) if is_linked else link(table)).index
    pairs = [(a, b, entities[a] == entities[b]) for a, b in index.questions(20)]
    index.retrain(pairs=pairs, n_bits=512)
    assert np.array_equal(index.encode(Records(table)), index.codes())
    groups = index.duplicates()
    assert all(len(set(entities[group])) == 1 for group in groups)
    assert sum(len(group) - 1 for group in groups) >= 57
    assert groups.precision > 0.9
    if is_linked:
        with pytest.raises(InputError, match="link both"):
            index.retrain(features={"face": np.eye(300)})
    else:
        index.retrain(features={"face": np.eye(300)[entities]})
        assert sum(len(group) - 1 for group in index.duplicates()) >= 59


def test_an_index_trains_on_labels_or_pairs(one_table):
    table, entities = one_table
    pairs = [(a, b) for a in range(300) for b in range(a) if entities[a] == entities[b]]
    for supervision in ({"labels": entities}, {"pairs": pairs[:20]}):
        index = FusedIndex().train(Records(table), **supervision)
        index.add(Records(table))
        index.retrain()
        assert sum(len(group) - 1 for group in index.duplicates()) in range(58, 62)


def test_a_removed_record_is_erased_from_the_files(one_table, tmp_path):
    table = pd.DataFrame(one_table[0])
    table.loc[7, "last"] = "Quixwortz"
    index = link(table).index
    index.save(tmp_path / "people")
    index.remove([7])
    index.compact()
    index.save()
    assert not any(b"uixwortz" in path.read_bytes() for path in (tmp_path / "people").iterdir())


def test_a_later_record_takes_the_types_and_ids_of_the_index(tmp_path):
    first = {"number": ["a", "b"], "model": ["X1", "500 GT"], "note": ["old", "new"]}
    index = link(Records(first, id_column="number", metadata_columns=["note"])).index
    (path := tmp_path / "new.csv").write_text("number,model,note\nc,500,x1\n")
    index.add(records := Records(path, like=index), records.ids, records.metadata)
    assert index.metadata(["c"]) == {"model": ["500"], "note": ["x1"]}
    assert np.array_equal(index.encode(Records({"model": ["500"]})), index.codes(["c"]))


def test_other_kinds_of_input_are_rejected(two_tables, two_table_links):
    records = Records(two_tables[0])
    with pytest.raises(InputError, match="keep_features"):
        FusedIndex(keep_features=False).train(records)
    with pytest.raises(InputError, match=r"Records\(table\)"):
        two_table_links.index.search(np.zeros((1, 1024)))
    with pytest.raises(InputError, match="record"):
        FusedIndex(8, "lsh").train(np.eye(20)).search(records)
    with pytest.raises(InputError, match=r"Records\(table\)"):
        two_table_links.index.search(pd.DataFrame(two_tables[0]))


def test_an_index_that_outgrows_its_model_learns_its_new_common_words(synthetic):
    rng = np.random.default_rng(6)
    index = link(synthetic.generate_people(100, rng)).index
    newcomers = synthetic.generate_people(1500, rng)
    newcomers["town"][:], newcomers["street"][:] = "Zyxton", "1 Quuxley Road"
    newcomers["last"] = rng.choice(newcomers["last"][:5], 1500)
    index.add(Records(newcomers))
    assert sum(map(len, index.duplicates())) <= 4


def test_compact_drops_the_words_that_only_removed_records_shared(synthetic):
    table = pd.DataFrame(synthetic.generate_people(200, np.random.default_rng(7)))
    table.loc[:3, "town"] = "Quixwortz Upon Zyx"
    index = link(table).index

    def count_listed_keys():
        model = index.working_copy.snapshot.scorer.linkage_model
        frequencies = model.mixture.comparator.frequencies
        return np.array([len(frequencies.words.keys), len(frequencies.bigrams.keys)])

    counts = count_listed_keys()
    index.remove([0, 1])
    index.compact()
    assert (counts - count_listed_keys() >= [3, 2]).all()
