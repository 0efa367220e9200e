import time

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1


def wait_for(condition, seconds=90):
    """Returns the condition's first true value. A costly condition is tried less often."""
    deadline = time.monotonic() + seconds
    while True:
        start = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, "the condition never came true"
        time.sleep(min(max(_SHORTEST_PAUSE, now - start), _LONGEST_PAUSE))
