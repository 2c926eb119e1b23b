"""One callable of each kind."""

import collections
import functools
import math

import torch  # noqa: F401 (a process can come to be observed here, with this module half run)

Pair = collections.namedtuple("Pair", "left right")


class Box:
    root = math.sqrt  # a built-in function is not bound to the instance

    def __init__(self, size=1):
        self.size = size

    def grow(self):
        return self.size + 1

    @classmethod
    def make(cls):
        return cls()

    @staticmethod
    def twice(number):
        return 2 * number


class Crate(Box):
    pass


def factorial(number):
    return number * factorial(number - 1) if number else 1


@functools.cache
def cached():
    return 7
