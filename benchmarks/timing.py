"""The typical time of an action."""

import statistics
import timeit


def median_seconds(action, rounds):
    return statistics.median(timeit.repeat(action, number=1, repeat=rounds))
