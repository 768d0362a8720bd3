"""OASST: a tree of messages with ranked `replies`. `layouts` nests a flat file of such messages the same way."""

from workbench.data.records import Notes
from workbench.data.schemas.cells import as_flag, as_text, is_empty
from workbench.data.schemas.keys import PARENT_KEYS, normalize
from workbench.data.schemas.registry import Object, rewrites, without

_ABOUT_THE_REVIEW = (
    *("replies", "rank", "deleted", "review_result", "review_count", "labels", "emojis", "detoxify", "lang"),
    *("synthetic", "model_name", "tree_state", "events"),
)


@rewrites("record", "prompt", "replies")
def oasst_tree(record: Object, notes: Notes) -> list[Object] | None:
    """One conversation for each tree: the path along its best-ranked replies."""
    root = record if "replies" in record and "role" in record else record.get("prompt")
    if not isinstance(root, dict) or "replies" not in root:
        return None
    path = [root]
    while replies := _usable(path[-1]):
        if len(replies) > 1:
            what = "of several replies to one message, the best-ranked is read, or else the first"
            notes.add("other branches", what, "To train on the others, write each as a row of its own.")
        path.append(min(replies, key=_preference))
    while path and _is_prompt(path[-1]):
        path.pop()
    if not path or not _is_usable(root):
        notes.add("tree left out", "a tree has no usable reply", "Nothing needs to be done.")
        return []
    messages = [
        {key: item for key, item in without(node, *_ABOUT_THE_REVIEW).items() if normalize(key) not in PARENT_KEYS}
        for node in path
    ]
    return [({} if root is record else without(record, "prompt", "tree_state")) | {"messages": messages}]


def _usable(node: Object) -> list[Object]:
    return [reply for reply in node.get("replies") or () if _is_usable(reply)]


def _is_usable(node: Object) -> bool:
    return not as_flag(node.get("deleted")) and as_flag(node.get("review_result")) is not False


def _is_prompt(node: Object) -> bool:
    return as_text(node.get("role", node.get("from"))).lower() in ("prompter", "user", "human")


def _preference(node: Object) -> tuple[bool, float]:
    """A question that nobody answered comes last."""
    return _is_prompt(node) and not _usable(node), float("inf" if is_empty(node.get("rank")) else node["rank"])
