"""Registered classes for tests."""

import dataclasses
from typing import ClassVar

import tensorwire as tw


def dataclass_of(*fields, name="Batch", **options):
    return tw.register(dataclasses.make_dataclass(name, fields, **options))


class Box:
    """It shows what its `unflatten` is given."""

    built: ClassVar[list] = []
    refusal = None

    def __init__(self, contents):
        self.contents = contents

    @classmethod
    def enrol(cls, refusal=None):
        """Its `unflatten` raises for as long as `Box.refusal` is set."""

        def unflatten(contents):
            cls.built.append(contents)
            if cls.refusal is not None:
                raise cls.refusal
            return cls(contents)

        cls.refusal = refusal
        tw.register(cls, lambda box: box.contents, unflatten)
