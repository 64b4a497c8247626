"""Which model a MONAI Label app serves: safe publishing, versions and the stable split. See `docs/models.md`.

A round is one training of one model. Its savers write a candidate, never the served file. In each worker a `Publisher`
scores the models, and on rank 0 a `Gate` decides on each candidate. Only `ModelStore` writes the served file.
"""
