"""The default method beside what a user would assemble instead, on the same splits.

    python benchmarks/quality.py DATA_DIRECTORY [--task TEXT ...] [--seed N]

Scores are mean average precision.
"""

import argparse

import numpy as np
from sklearn.preprocessing import StandardScaler

from fusedindex import FusedIndex, InputError
from tasks import TASKS, split_task, unpack_signs
from timing import describe_machine, print_header, print_row

BIT_COUNT = 256
SHORT_BIT_COUNT = 64


def fit_standardizer(training_features):
    """Return a function from features to standardized columns, with equal weight per feature."""
    scalers = {name: StandardScaler().fit(array) for name, array in training_features.items()}

    def standardize_features(features):
        blocks = [scaler.transform(features[name]) for name, scaler in scalers.items()]
        return np.hstack([block / (block.shape[1] * len(blocks)) ** 0.5 for block in blocks])

    return standardize_features


def score_method(split, n_bits, method, seed):
    """Return the score of our `method` on `split`."""
    index = FusedIndex(n_bits, method, seed)
    training_features = split.training_features
    try:
        index.train(training_features, **split.train_options)
    except InputError:  # ITQ gives at most one bit per column
        return score_method(split, n_bits - SHORT_BIT_COUNT, method, seed)
    return split.score_embedding(lambda features: unpack_signs(index.encode(features)))


def compare_baselines(split, seed):
    """Return the table cells of our methods and of untrained baselines, by column title."""
    training_features = split.training_features
    standardize_features = fit_standardizer(training_features)

    def compute_signs(features):
        return np.copysign(1, standardize_features(features))

    single_feature_scores = [
        split.score_embedding(fit_standardizer({name: array}))
        for name, array in training_features.items()
    ]
    scores = {
        "`auto`": score_method(split, BIT_COUNT, "auto", seed),
        f"`auto`, {SHORT_BIT_COUNT} bits": score_method(split, SHORT_BIT_COUNT, "auto", seed),
        "`fusion`": score_method(split, BIT_COUNT, "fusion", seed),
        "ITQ": score_method(split, BIT_COUNT, "itq", seed),
        "Sign bits": split.score_embedding(compute_signs),
        "Float cosine": split.score_embedding(standardize_features),
        "Best feature": max(single_feature_scores),
    }
    return {title: f"{score:.3f}" for title, score in scores.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--task", action="append", help="only the tasks whose name contains this")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    task_names = [name for text in options.task or [""] for name in TASKS if text in name]
    print(describe_machine())
    for position, name in enumerate(task_names):
        split = split_task(options.directory, TASKS[name], options.seed)
        cells = compare_baselines(split, options.seed)
        if position == 0:
            print_header("Task", *cells)
        print_row(name, *cells.values())


if __name__ == "__main__":
    main()
