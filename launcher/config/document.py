"""A config as it was written: its values, the place of each, and which are copies made by an alias."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import InputError

Key = tuple[str | int, ...]
ABSENT: Any = object()


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def split(name: str) -> Key:
    return tuple(int(part) if part.isdecimal() else part for part in name.split("."))


def lookup(tree: Any, key: Key) -> Any:
    """The value at a key, or ABSENT."""
    for part in key:
        in_list = isinstance(tree, list) and isinstance(part, int) and part < len(tree)
        if not (in_list or (isinstance(tree, dict) and part in tree)):
            return ABSENT
        tree = tree[part]
    return tree


def walk(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value under its key, each container before what it holds."""
    yield key, tree
    if isinstance(tree, dict | list):
        for part, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from walk(child, (*key, part))


@dataclass
class Document:
    tree: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    """The file and line of each key. An override has none."""
    aliases: dict[Key, list[Key]] = field(default_factory=dict)
    """For the key of each anchor, the keys of its aliases."""
    anchor_of: dict[Key, Key] = field(default_factory=dict)
    """The aliases that still follow their anchor: those that have not been set since."""

    def link(self, alias: Key, anchor: Key) -> None:
        self.aliases.setdefault(anchor, []).append(alias)
        self.anchor_of[alias] = anchor

    def where(self, key: Key) -> str:
        """The place and name of a key, for a message. A key that was left out is placed at its section."""
        written = key
        while written and lookup(self.tree, written) is ABSENT:
            written = written[:-1]
        return ": ".join(filter(None, [self.places.get(written), dotted(key)]))

    def merge(self, upper: "Document") -> None:
        """Lay another file over this one. Mappings merge, and anything else replaces."""
        for name, value in upper.tree.items():
            self.assign((name,), value, upper.places)
        for alias, anchor in upper.anchor_of.items():
            self.link(alias, anchor)

    def override(self, name: str, value: Any) -> None:
        """Set a dotted key. A number is an index into a list, and one past its end appends."""
        key: Key = ()
        for part in name.split("."):
            parent = lookup(self.tree, key)
            if isinstance(parent, list):
                if part not in map(str, range(len(parent) + 1)):
                    fix = f"give an index from 0 to {len(parent)}; {len(parent)} adds an item"
                    raise InputError(f"{dotted(key)} is a list with no item {part}", name, fix)
                key += (int(part),)
                continue
            if parent is ABSENT or parent is None:
                self._put(key, [] if part == "0" else {}, {})
            elif not isinstance(parent, dict):
                raise InputError(f"{dotted(key)} is a single value, with no keys under it", name)
            key += (0 if lookup(self.tree, key) == [] else part,)
        self.assign(key, value, {})

    def assign(self, key: Key, value: Any, places: Mapping[Key, str]) -> None:
        if isinstance(value, dict) and isinstance(lookup(self.tree, key), dict):
            for name, child in value.items():
                self.assign((*key, name), child, places)
        else:
            for inner, _ in walk(value, key):
                self.anchor_of.pop(inner, None)
            self._put(key, value, places)

    def _put(self, key: Key, value: Any, places: Mapping[Key, str]) -> None:
        """Replace a value, and those of its aliased copies that nothing has changed since."""
        old = lookup(self.tree, key)
        if old == value and type(old) is type(value):
            return
        parent: Any = lookup(self.tree, key[:-1])
        if isinstance(parent, list) and key[-1] == len(parent):
            parent.append(deepcopy(value))
        elif isinstance(parent, dict) or old is not ABSENT:
            parent[key[-1]] = deepcopy(value)
        else:
            return  # a copy whose surroundings have been replaced
        for inner, _ in walk(value, key):
            self.places[inner] = places.get(inner, "")
        for length in range(1, len(key) + 1):
            for alias in self.aliases.get(key[:length], ()):
                copy = alias + key[length:]
                if self.anchor_of.get(alias) == key[:length] and lookup(self.tree, copy) == old:
                    self._put(copy, value, {})
