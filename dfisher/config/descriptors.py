"""Descriptor serialisation, so that a worker or a later process can rebuild a descriptor."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any, get_type_hints

import pydantic

from dfisher.maths.descriptors.protocol import Descriptor

BUILT_IN = {
    "sift": "dfisher.maths.descriptors.sift:Sift",
    "colour": "dfisher.maths.descriptors.colour:Colour",
    "phow": "dfisher.maths.histograms.phow:Phow",
    "phog": "dfisher.maths.histograms.phog:Phog",
    "deep": "dfisher.features.networks:Network",
    "embeddings": "dfisher.features.embeddings:Embeddings",
}


def build_descriptor(name: str, options: Mapping[str, Any]) -> Descriptor:
    """Build the descriptor called ``name``, which is built in or is a ``module:Class`` path."""
    cls = _import_class(name)
    hints = get_type_hints(cls)
    known = [field.name for field in dataclasses.fields(cls)]
    validated = {}
    for key, value in options.items():
        if key not in known:
            raise ValueError(f"{name} has no setting {key!r}; it has {', '.join(known) or 'none'}")
        try:
            validated[key] = pydantic.TypeAdapter(hints[key]).validate_python(value)
        except pydantic.ValidationError as error:
            raise ValueError(f"{key}: {error.errors()[0]['msg']}") from None
    try:
        return cls(**validated)
    except TypeError as error:
        raise ValueError(str(error)) from None


def serialise_descriptor(descriptor: Any) -> dict[str, Any]:
    """Return a descriptor's name and all its settings, as JSON values."""
    cls = type(descriptor)
    path = f"{cls.__module__}:{cls.__qualname__}"
    name = next((name for name, built_in in BUILT_IN.items() if built_in == path), path)
    if _import_class(name) is not cls:
        raise ValueError(f"{path} has been redefined; instantiate the descriptor again")
    # Not through pydantic's view of the class: pickling alters one defined in a script.
    settings = {field.name: getattr(descriptor, field.name) for field in dataclasses.fields(cls)}
    return {"descriptor": name, **pydantic.TypeAdapter(Any).dump_python(settings, mode="json")}


def validate_imported(name: str) -> None:
    """Refuse a descriptor, named by an untrusted file, unless building it imports nothing new."""
    if name in BUILT_IN:
        return
    module, _, attribute = name.partition(":")
    # A static lookup, because a module's __getattr__ may import others.
    cls = inspect.getattr_static(sys.modules.get(module), attribute, None)
    if cls is None:
        raise ValueError(
            f"its descriptor {name!r} is not imported, and importing a module runs its code. If "
            f"you trust {module!r}, import it before loading the model, or give --import {module}"
        )
    if not (_is_descriptor_class(cls) and f"{cls.__module__}:{cls.__qualname__}" == name):
        raise ValueError(f"{name} is not a dataclass with a describe(images) method")


def _is_descriptor_class(cls: Any) -> bool:
    return inspect.isclass(cls) and dataclasses.is_dataclass(cls) and hasattr(cls, "describe")


def _import_class(name: str) -> type:
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    if not attribute:
        raise ValueError(
            f"there is no descriptor {name!r}; choose from {', '.join(BUILT_IN)}, "
            "or name your own as 'module:Class'"
        )
    try:
        cls = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"cannot import {name} ({error}); define it at the top level of a module"
        ) from None
    if not _is_descriptor_class(cls):
        raise ValueError(f"{name} is not a dataclass with a describe(images) method")
    return cls
