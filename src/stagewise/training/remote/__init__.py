"""The engine for rows that are on a Dask cluster.

Each worker is a `Member` of a tree of actors, and holds some of the rows. The member at the root
also grows the trees: its questions go down the tree, and the answers are summed on their way up.
The client only asks for one finished tree after another, and replaces the members that it loses.
"""
