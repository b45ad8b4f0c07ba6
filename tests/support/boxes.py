"""A registered class that shows what its `unflatten` is given."""

from typing import ClassVar

import tensorwire as tw


class Box:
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
