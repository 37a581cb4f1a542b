"""What a launcher gives the ranks of a job."""

import tempfile
from contextlib import contextmanager


def variables_of(ranks):
    own = dict.fromkeys(["RANK", "LOCAL_RANK"], str(ranks.rank))
    return own | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks.world))


@contextmanager
def shared_folder(ranks):
    with tempfile.TemporaryDirectory() as own:
        yield ranks.gather(own)[0]
        ranks.gather(None)
