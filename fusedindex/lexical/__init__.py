"""Ranking normalized text by its words: postings, the variants of a query's words, and BM25."""
