"""A conversation's messages, kept in a form that every provider accepts.

The smaller view of them that is sent after compaction is made here too.
"""
