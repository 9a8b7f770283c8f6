"""Calls functions on the other machines of a Ray cluster. It knows nothing of models.

The notebook is the process that the user works in, and a node is a machine of the cluster. The
notebook has a `Link` to one actor on each node that it uses. The modules that import Ray, which are
`actor`, `code_pickling`, `parcels` and `ray_link`, are imported when a node is first needed.
"""
