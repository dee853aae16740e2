"""Gathers the images of a snippet that has ended, for the trace and for its agent's model."""

from dataclasses import replace

from orchestrator._records.snippet import ExecutedSnippet
from orchestrator._records.trace import Node, images_in, omit_images
from sandbox import Image
from sandbox.embedding import ImageLimits, split_images


def with_images(snippet: ExecutedSnippet, from_tools: list[Image]) -> ExecutedSnippet:
    """Put a snippet's images in its node, and return it with those and its sub-agents' images.

    Its own are those that it showed, those in its value, and those that tools gave beside their
    values. An image of the last two kinds is skipped if it has been shown already.
    """
    node, shown = snippet.node, snippet.result.images
    described_value, in_value = split_images(snippet.value)
    of_sub_agents = images_in(node)
    seen = {*of_sub_agents, *shown}
    own = shown + [image for image in dict.fromkeys(from_tools + in_value) if image not in seen]
    node.images = ImageLimits().select(own)
    omit_images(node, len(own) - len(node.images))
    return replace(snippet, images=of_sub_agents + node.images, described_value=described_value)


def with_earlier_parts(snippet: ExecutedSnippet, parts: list[Node]) -> ExecutedSnippet:
    """Add what a snippet had done before it paused, which its model has yet to see."""
    images = [image for part in parts for image in images_in(part)]
    return replace(snippet, earlier_parts=parts, images=[*images, *snippet.images])
