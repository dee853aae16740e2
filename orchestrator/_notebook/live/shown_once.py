"""Leaves out of a magic's tree what its cell shows anyway."""

from dataclasses import replace

from orchestrator._records.trace import Node


def without_the_cells_output(root: Node) -> Node:
    """Copy a tree without its pictures, and without its root's printed text and answer."""
    copy = _without_images(root, None)
    answer = root.result if root.status == "ok" else None
    for node in (copy, *(each for each in copy.children if each.kind in ("snippet", "model"))):
        node.output = ""
        if node.result == answer:
            node.result = ""
    return copy


def _without_images(node: Node, parent: Node | None) -> Node:
    copy = replace(node, parent=parent, images=[])
    copy.children = [_without_images(child, copy) for child in node.children]
    return copy
