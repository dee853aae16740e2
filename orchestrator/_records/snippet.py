"""What came of one snippet that an agent ran."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator._display.states import has_error
from orchestrator._records.trace import CORRECTED, Node, media_to_pass_on, omit_media
from sandbox import Media, Result
from sandbox.embedding import ImageLimits, split_images

KILLS = ("timeout", "memory", "crashed")
"""The kinds of error with which a snippet loses its guest."""


@dataclass(frozen=True)
class ExecutedSnippet:
    result: Result
    node: Node
    finished: bool = False
    """Whether it called `finish`."""
    value: Any = None
    """What it gave to `finish`, or else its own value."""
    ran: bool = True
    """This is false if the agent's guard denied the snippet, or took all of its time."""
    media: Sequence[Media] = ()
    """Its sub-agents' media and then its own. Its node may have had no room for them."""
    described_value: Any = None
    """`value`, with a description in place of the bytes of any media."""
    earlier_parts: Sequence[Node] = ()
    """Its nodes in earlier traces, with what it had done before each pause or crash."""

    @property
    def has_news(self) -> bool:
        """Whether it gave or showed anything, lost any variable, or made a call that failed."""
        result, parts = self.result, [*self.earlier_parts, self.node]
        if self.value is not None or self.media or result.output or result.lost or result.reset:
            return True
        calls = (call for part in parts for call in part.children)
        return any(map(has_error, calls)) or any(p.output or p.omitted_failures for p in parts)

    @property
    def corrected_calls(self) -> list[Node]:
        parts = [*self.earlier_parts, self.node]
        return [call for part in parts for call in part.children if CORRECTED in call.details]

    @property
    def was_killed(self) -> bool:
        error = self.result.error
        return self.ran and error is not None and error.kind in KILLS


def with_media(snippet: ExecutedSnippet, from_tools: list[Media]) -> ExecutedSnippet:
    """Put a snippet's media in its node, and return it with those and its sub-agents' media.

    Its own are those that it showed, those in its value, and those that tools gave beside their
    values. One of the last two kinds is skipped if it has been shown already.
    """
    node, shown = snippet.node, snippet.result.media
    described_value, in_value = split_images(snippet.value)
    of_sub_agents = media_to_pass_on(node)
    seen = {*of_sub_agents, *shown}
    own = shown + [each for each in dict.fromkeys(from_tools + in_value) if each not in seen]
    node.images = ImageLimits().select(own)
    omit_media(node, len(own) - len(node.images))
    return replace(snippet, media=of_sub_agents + node.images, described_value=described_value)


def with_earlier_parts(snippet: ExecutedSnippet, parts: list[Node]) -> ExecutedSnippet:
    """Add what a snippet had done before it paused, which its model has yet to see."""
    media = [each for part in parts for each in media_to_pass_on(part)]
    return replace(snippet, earlier_parts=parts, media=[*media, *snippet.media])
