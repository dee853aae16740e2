import ctypes
import threading

from orchestrator._asking.turns import the_persons_attention
from orchestrator._display.text import visible
from sandbox._host.concurrency import in_thread


async def ask_in_notebook(question: str) -> str:
    """Ask in the notebook's own input box, under the running cell."""
    asking: list[int] = []

    def ask() -> str:
        asking.append(threading.get_ident())
        try:
            return input(f"{visible(question)} ")
        finally:
            asking.clear()

    async with the_persons_attention():
        try:
            return await in_thread(ask)
        finally:
            # The kernel's `input` polls until it is answered or interrupted. Left alone, it would
            # take the answer to the next question.
            for thread in asking[:]:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
                )
