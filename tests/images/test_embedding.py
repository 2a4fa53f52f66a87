"""Photos beside a caller's embedding: copies rank first, and the embedding orders the rest."""

import numpy as np
from sklearn.metrics.pairwise import cosine_similarity

from fusedindex import FusedIndex, Images

COUNT = 60


def test_photos_and_an_embedding_rank_as_well_as_the_embedding(generators):
    rng = np.random.default_rng(0)
    scenes = [generators.create_scene(seed, (96, 72)) for seed in range(COUNT + 20)]
    classes = np.arange(len(scenes)) % 6
    vectors = rng.normal(size=(6, 32))[classes] + 1.2 * rng.normal(size=(len(scenes), 32))
    features = {**Images(scenes[:COUNT]), "clip": vectors[:COUNT]}
    index = FusedIndex(64).train(features)
    index.add(features)

    def measure_precision(ids):
        return (classes[ids] == classes[COUNT:, None]).mean()

    hits = index.search({**Images(scenes[COUNT:]), "clip": vectors[COUNT:]}, k=5)
    nearest = np.argsort(-cosine_similarity(vectors[COUNT:], vectors[:COUNT]))[:, :5]
    assert measure_precision(hits.ids) > measure_precision(nearest) - 0.01

    copies = Images([scene.resize((80, 60)) for scene in scenes[:5]])
    hits = index.search({**copies, "clip": vectors[COUNT : COUNT + 5]}, k=1)
    assert hits.ids[:, 0].tolist() == list(range(5)) and (hits.probabilities > 0.5).all()
