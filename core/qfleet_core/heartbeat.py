"""The sign of progress that tells a slow role from one that hangs.

One step of a role can be long: a whole batch of slow simulators, or a draw's updates. So each piece
of such work beats.
"""

beats = 0


def beat() -> None:
    global beats
    beats += 1
