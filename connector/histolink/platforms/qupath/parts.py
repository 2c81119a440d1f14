"""Decodes the small parts of a serialized object. Each raises on anything but the expected."""

from typing import Any

from histolink import limits
from histolink.platforms.qupath.java.values import Instance


def read_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("text is missing")
    return value


def read_collection(collection: Instance) -> list[Any]:
    """The elements of any of Java's lists."""
    return list((collection["list"] if "list" in collection.fields else collection).elements)


def read_measurements(listed: Instance | None) -> dict[str, float]:
    if listed is None:
        return {}
    if "list" in listed.fields:
        return {read_text(item["name"]): float(item["value"]) for item in read_collection(listed)}
    return dict(zip(map(read_text, read_collection(listed["names"])), listed["values"].tolist(), strict=False))


def read_metadata(stored: Instance | None) -> dict[str, str]:
    if stored is None:
        return {}
    _, keys, values = stored.elements
    return {
        read_text(key): value and read_text(value) for key, value in zip(keys.elements, values.elements, strict=True)
    }


def read_class_name(path_class: Instance | None) -> str:
    parts: list[str] = []
    while path_class is not None and path_class["name"] is not None:
        limits.check_nesting(len(parts) + 1, "a class")
        parts.insert(0, read_text(path_class["name"]))
        path_class = path_class["parentClass"]
    return ": ".join(parts)


def read_number(boxed: Instance | None) -> Any:
    return None if boxed is None else boxed["value"]
