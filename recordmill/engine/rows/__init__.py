"""The plan and the commit of a dataset whose inputs are the rows of containers.

There may be a hundred million, so they are columns and never objects. The steps between those two,
from the sort to the shards, are those of any job.
"""
