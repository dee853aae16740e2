"""Snippets that make a variable which no snapshot can hold."""


def unsavable(language, name="f"):
    return f"{name} = " + {"lua": "coroutine.create(print)", "python": "(n for n in ())"}[language]
