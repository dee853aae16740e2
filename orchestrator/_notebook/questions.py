"""Asks a person questions in a notebook."""

import ctypes
import threading

from orchestrator._display.text import visible
from orchestrator._spec.human import one_question_at_a_time
from sandbox.embedding import run_in_thread


async def ask_in_notebook(question: str) -> str:
    """Ask a question in the notebook's input box, under the running cell.

        class Assistant(Agent):
            tools = [HumanTool(ask_in_notebook)]

    Questions are asked one at a time. If the wait is cancelled, the person is told that the
    question was withdrawn.

    Args:
        question: The text to show. Control characters in it are shown as escapes.

    Returns:
        What the person typed.

    Raises:
        Exception: Whatever the kernel's `input` raises, as when the front end takes no input.
    """
    asking: list[int] = []

    def ask() -> str:
        asking.append(threading.get_ident())
        try:
            return input(f"{visible(question)} ")
        finally:
            asking.clear()

    async with one_question_at_a_time():
        try:
            return await run_in_thread(ask)
        finally:
            # The kernel's `input` polls until it is answered or interrupted. It is interrupted
            # here, or it would take the answer to the next question.
            for thread in asking[:]:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
                )
