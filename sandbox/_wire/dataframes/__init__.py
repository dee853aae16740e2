"""DataFrames, Series and arrays, which are all called DataFrames where they are treated alike.

`objects` recognizes them, `records` gives their plain form, and `scalars` and `zones` write the
dates and decimals in them. `encoding` and the other modules that it uses are imported only when
needed, because they import pandas and pyarrow.
"""
