"""Which items match: labels and labelled pairs, scoring, clustering and active learning."""
