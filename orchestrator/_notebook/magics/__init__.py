"""The cell magics `%%lua`, `%%pysandbox` and `%%agent`.

Their options, their conversations and the output of their cells belong here.
"""
