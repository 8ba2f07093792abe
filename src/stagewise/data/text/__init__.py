"""Columns of prose, names, or codes with parts.

`detection` finds them and chooses a `Vocabulary` from the cells alone. `preprocessing/words.py`
then learns a weight for each token, and a `TextColumn` turns new cells into inputs.
"""
