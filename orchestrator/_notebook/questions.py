import ctypes
import threading

from orchestrator._display.text import visible
from orchestrator._spec.human import one_question_at_a_time
from sandbox.embedding import run_in_thread


async def ask_in_notebook(question: str) -> str:
    """Ask in the notebook's own input box, under the running cell."""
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
            # The kernel's `input` polls until it is answered or interrupted. Left alone, it would
            # take the answer to the next question.
            for thread in asking[:]:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
                )
