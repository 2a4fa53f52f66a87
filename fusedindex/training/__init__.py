"""Training: from features and supervision to a model. Start at `pipeline.py`.

`auto/` is the default method, and `methods/` has the other named ones.
"""
