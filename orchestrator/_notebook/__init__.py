"""The IPython extension: cell magics, a live tree under each cell, and forms for a person.

Only code that needs IPython or a Jupyter kernel belongs here.
"""
