"""What the GPU under test can run."""

import functools

import expertly as ex


@functools.cache
def has_hopper():
    """Any other failure is raised, so that a broken backend cannot pass for a missing one."""
    try:
        ex.create_moe(2, 128, 128, ex.Routing(1), backend="hopper", device="cuda")
    except ex.Error as error:
        if "needs a Hopper GPU" not in str(error):
            raise
        return False
    return True
