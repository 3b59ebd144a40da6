import functools

from rpctest import current_cluster, dist_init


def on_rank_zero(world_size=2, **options):
    """Like `dist_init`, for a test whose other ranks only serve."""

    def decorate(test):
        @functools.wraps(test)
        def on_every_rank(*args, **kwargs):
            cluster = current_cluster()
            if cluster.rank == 0:
                test(*args, **kwargs)
            cluster.barrier()

        return dist_init(world_size=world_size, **options)(on_every_rank)

    return decorate
