"""The parts that `Sandbox` is made of, for programs that need more control than it gives.

A `Session` runs snippets, and a `CallHandler` of your own answers their calls. The rest helps a
handler to check arguments, copy values and call functions in the way that `Sandbox` does.
"""

from sandbox._host.base.concurrency import ToolThreads, call_function, run_in_thread, task_group
from sandbox._host.base.errors import Mismatch
from sandbox._host.base.extras import extra_problem
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.per_process import PerProcess
from sandbox._host.base.runner import Runner
from sandbox._host.base.slices import in_slices
from sandbox._host.base.time_zones import check_timezone
from sandbox._host.files.changes import mounted_with
from sandbox._host.files.given_files import read_files, read_mounts
from sandbox._host.files.mounts import Mounted, mounted_again
from sandbox._host.functions.arguments import check_name, is_keyword_table
from sandbox._host.functions.calls import (
    CallFailed,
    CallHandler,
    EndSnippet,
    FinishedCall,
    SnippetCall,
    SuspendCall,
)
from sandbox._host.functions.host_function import HostFunction
from sandbox._host.functions.marks import mark, marks_of, one_at_a_time, without_marks
from sandbox._host.functions.urls import without_url_secrets
from sandbox._host.process.guest_config import can_have_folder
from sandbox._host.process.preloading import preload
from sandbox._host.session.checking import CallCheck
from sandbox._host.session.request import FunctionCall, pack_inputs
from sandbox._host.session.session import Session
from sandbox._host.state.log_entries import Log
from sandbox._host.state.snapshots import Variables
from sandbox._host.values.frames import unpack
from sandbox._host.values.images import ImageLimits, split_images
from sandbox._host.values.literals import check_known_parts
from sandbox._host.values.patterns import matches
from sandbox._host.values.plain import Exact, Marker, pack, size_of, to_plain
from sandbox._host.values.repairs import Repairs
from sandbox._host.values.result import Replacement, Suspended
from sandbox._host.values.validation import Validator
from sandbox._wire.bounds import MAX_CODE_SIZE
from sandbox._wire.dataframes.objects import is_dataframe
from sandbox._wire.messages import ENDS_SNIPPET, UNKNOWN, Interface, WrittenCall
from sandbox._wire.pacing import pause
from sandbox._wire.text import cut, sendable, text_in

__all__ = [
    "ENDS_SNIPPET",
    "MAX_CODE_SIZE",
    "UNKNOWN",
    "CallCheck",
    "CallFailed",
    "CallHandler",
    "EndSnippet",
    "Exact",
    "FinishedCall",
    "FunctionCall",
    "HostFunction",
    "ImageLimits",
    "Interface",
    "Log",
    "Marker",
    "MemoryAccount",
    "MemoryRefused",
    "Mismatch",
    "Mounted",
    "PerProcess",
    "Repairs",
    "Replacement",
    "Runner",
    "Session",
    "SnippetCall",
    "SuspendCall",
    "Suspended",
    "ToolThreads",
    "Validator",
    "Variables",
    "WrittenCall",
    "call_function",
    "can_have_folder",
    "check_known_parts",
    "check_name",
    "check_timezone",
    "cut",
    "extra_problem",
    "in_slices",
    "is_dataframe",
    "is_keyword_table",
    "mark",
    "marks_of",
    "matches",
    "mounted_again",
    "mounted_with",
    "one_at_a_time",
    "pack",
    "pack_inputs",
    "pause",
    "preload",
    "read_files",
    "read_mounts",
    "run_in_thread",
    "sendable",
    "size_of",
    "split_images",
    "task_group",
    "text_in",
    "to_plain",
    "unpack",
    "without_marks",
    "without_url_secrets",
]
