"""Run a test's body on several gloo ranks."""

import functools
import inspect

import pytest
import torch.distributed as dist

from tests.handlers.ranks import on_ranks


def succeed(world, function, *arguments):
    results = on_ranks(world, lambda: [function(*arguments)])
    errors = [f"rank {rank}: {result or 'died'}" for rank, result in enumerate(results) if not isinstance(result, list)]
    assert not errors, "\n".join(errors)
    return [result[0] for result in results]


def ranks(world):
    """Decorate a test so that it runs on each of `world` ranks, with `rank` as its first argument."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            def body():
                try:
                    test(dist.get_rank(), **arguments)
                except pytest.fail.Exception as failure:
                    raise AssertionError(failure) from failure
                dist.barrier()

            succeed(world, body)

        signature = inspect.signature(test)
        run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return run

    return decorate
