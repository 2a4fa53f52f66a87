"""Approximate search by the cosine of one stored feature, in an inverted file.

`building` makes the file with NumPy, `calibration` measures its recall, and `kernel` searches it.
All distances are Euclidean, between vectors of unit length: the square is 2 - 2 cosine.
"""
