"""Cut some work short within this process, at each of its steps in turn."""

import os
from itertools import count
from unittest.mock import patch


class Killed(BaseException):
    pass


def killed_ever_later(work, *calls, stride):
    """Try until it finishes, and yield after each kill. Each try may make `stride` more of these calls of `os`."""
    for attempt in count(1):
        steps = iter(range(stride * attempt))

        def dying(real, steps=steps):
            def step(*arguments, **options):
                if next(steps, None) is None:
                    raise Killed
                return real(*arguments, **options)

            return step

        try:
            with patch.multiple(os, **{name: dying(getattr(os, name)) for name in calls}):
                work()
        except Killed:
            yield attempt
        else:
            return
