"""DataFrames, Series and arrays, which are all called DataFrames where they are treated alike.

`objects` recognizes them and `records` gives their plain form, while `encoding` and the modules
that it uses are imported only when needed, because they import pandas and pyarrow.
"""
