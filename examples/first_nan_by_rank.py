"""Prints the first op with a NaN in its result on each rank of the folder that it is given."""

import sys

import duckdb
import torch_simple_trace as st

calls = st.table(sys.argv[1])
query = """
    select rank, step, op, line from calls where nan > 0
    qualify row_number() over (partition by rank order by time_ns) = 1
    order by time_ns
"""
print(*duckdb.execute(query).fetchall(), sep="\n")
