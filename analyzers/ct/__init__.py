"""The chest CT analyses.

`scans` examines each series, `selection` chooses among them, and `phases` prepares the chosen ones.
`pair_analysis` and `single_analysis` run those steps, measure the lungs and build the result.
"""
