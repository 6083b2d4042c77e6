"""From finished runs to the benchmark's report.

`weights` selects the weights to evaluate, `statistics` has the arithmetic, `results` and
`fingerprints` store the scores, `evaluation` compares them with baselines, and `report` renders it.
"""
