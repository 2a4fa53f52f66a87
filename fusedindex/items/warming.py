"""Doing before the first request all that searches would otherwise load or build as they go."""

import math

import numpy as np

from fusedindex.encoding.encoder import single_item_kernel
from fusedindex.encoding.quantization import product_kernel
from fusedindex.items import searching
from fusedindex.items.cosine import find_cosine_feature
from fusedindex.items.scope import SearchOptions, SearchScope
from fusedindex.items.text import get_text_extractor
from fusedindex.search import loading

_RECALL = 0.95
_HIT_COUNTS = (10, 100)  # a scan for many hits has its own kernel
_BATCH_SIZE = 32  # so has that of a batch
# Hyphens and decimals have their own normalization, and unknown words their own search.
_SAMPLE_TEXT = "wärm-up 2.5 qzxjvkw"


def warm_up_searches(scope: SearchScope) -> None:
    """Load every kernel that a search of `scope` may use, and run one search of each kind."""
    snapshot = scope.snapshot
    encoder = snapshot.model and snapshot.model.encoder
    widths = {snapshot.n_bits // 8}
    if encoder and encoder.hasher and encoder.parts:
        widths.add((snapshot.n_bits - encoder.hasher.n_bits) // 8)
    for width in widths:
        loading.try_load_scan(width)
    if any(segment.codes.partition for segment in snapshot.segments):
        loading.probe_policy.try_load(snapshot.n_bits // 8, math.inf)
    if encoder and not encoder.hasher:
        single_item_kernel.try_load(0, math.inf)
    if snapshot.keeps_features:
        product_kernel.try_load(0, math.inf)
    if not len(snapshot):
        return

    rows = snapshot.select_rows()[:_BATCH_SIZE]
    for k in _HIT_COUNTS:
        for codes in (snapshot.read_codes(rows), snapshot.read_codes(rows[:1])):
            for recall in (None, _RECALL):
                searching.search_codes(scope, codes, SearchOptions(k, recall=recall))
    if not encoder:
        return
    options = SearchOptions(_HIT_COUNTS[0])
    searching.search_neighbors(scope, rows[:1], options)
    if find_cosine_feature(snapshot):
        searching.search_neighbors(scope, rows[:1], options._replace(recall=_RECALL))
    extractor = get_text_extractor(snapshot.description)
    if snapshot.description and not extractor:
        return
    for query_count in (1, 2):  # one query has its own path
        queries: dict[str, object] = {
            name: np.ones((query_count, width), np.float32)
            for name, width in encoder.widths.items()
        }
        if extractor:
            queries[extractor.feature] = [_SAMPLE_TEXT] * query_count
        searching.search_features(scope, queries, options)
