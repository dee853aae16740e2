"""The parts that `Sandbox` is made of, for programs that need more control than it gives.

A `Session` runs snippets, and a `CallHandler` of your own answers their calls. The rest helps a
handler to check arguments, copy values and call functions in the way that `Sandbox` does.
"""

from sandbox._host.arguments import check_name, is_keyword_table
from sandbox._host.calls import (
    CallFailed,
    CallHandler,
    EndSnippet,
    FinishedCall,
    SnippetCall,
    SuspendCall,
)
from sandbox._host.concurrency import call_function, run_in_thread, task_group
from sandbox._host.frames import unpack
from sandbox._host.functions import HostFunction
from sandbox._host.given_files import read_files
from sandbox._host.images import ImageLimits, split_images
from sandbox._host.log.entries import Log
from sandbox._host.marks import mark, marks_of, without_marks
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._host.mismatch import Mismatch
from sandbox._host.patterns import matches
from sandbox._host.per_process import PerProcess
from sandbox._host.plain import pack, to_plain
from sandbox._host.repairs import Repairs
from sandbox._host.request import FunctionCall, pack_inputs
from sandbox._host.result import Replacement, Suspended
from sandbox._host.runner import Runner
from sandbox._host.sequential import one_at_a_time
from sandbox._host.session import Session
from sandbox._host.slices import in_slices, pause
from sandbox._host.validation import Validator
from sandbox._host.value_sizes import size_of
from sandbox._host.variables import Variables
from sandbox._wire.bounds import MAX_CODE_SIZE
from sandbox._wire.dataframes.objects import is_dataframe
from sandbox._wire.messages import Interface
from sandbox._wire.text import cut, sendable

__all__ = [
    "MAX_CODE_SIZE",
    "CallFailed",
    "CallHandler",
    "EndSnippet",
    "FinishedCall",
    "FunctionCall",
    "HostFunction",
    "ImageLimits",
    "Interface",
    "Log",
    "MemoryAccount",
    "MemoryRefused",
    "Mismatch",
    "PerProcess",
    "Repairs",
    "Replacement",
    "Runner",
    "Session",
    "SnippetCall",
    "SuspendCall",
    "Suspended",
    "Validator",
    "Variables",
    "call_function",
    "check_name",
    "cut",
    "in_slices",
    "is_dataframe",
    "is_keyword_table",
    "mark",
    "marks_of",
    "matches",
    "one_at_a_time",
    "pack",
    "pack_inputs",
    "pause",
    "read_files",
    "run_in_thread",
    "sendable",
    "size_of",
    "split_images",
    "task_group",
    "to_plain",
    "unpack",
    "without_marks",
]
