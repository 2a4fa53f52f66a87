from importlib import import_module
from pathlib import Path


def test_the_fused_code_beats_each_single_feature_on_mfeat(data_directory, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    experiment = import_module("papers").Experiment(data_directory, "mfeat", round_count=1)
    fused_score, *single_scores = (
        float(experiment.format_mean("fusion", 64, name))
        for name in (None, *experiment.data.features)
    )
    assert fused_score > max(single_scores) + 0.01
