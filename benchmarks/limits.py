"""How near each step of serving is to the limits of one core: python benchmarks/limits.py MODEL

A step's floor is its matrix arithmetic at the rate of a large product, or its operations' results written at the
rate of a large copy, whichever takes longer.
"""

import sys

import torch
from common import seconds, show
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import recsys
from recsys.device import keep_freed_memory
from recsys.pipeline.request import UserBatch

N_USERS = 128


class CountBytes(TorchDispatchMode):
    written = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.layout == torch.strided and not operation.is_view:
            self.written += result.nbytes
        return result


@torch.no_grad()
def measure(recommender):
    torch.set_num_threads(1)
    keep_freed_memory()
    square, source, target = torch.randn(1024, 1024), torch.randn(2**25), torch.empty(2**25)
    flops = 2 * 1024**3 / seconds(lambda: square @ square, 9, warm_up=True)
    bandwidth = source.nbytes / seconds(lambda: target.copy_(source), 9, warm_up=True)
    show("one core", gflops=flops / 1e9, copy_gb_per_s=bandwidth / 1e9)

    engine, by_length = recommender.engine, recommender.model.log.lengths.argsort()
    pipeline, retriever, eligible = engine.pipeline, engine.pipeline.retriever, engine.request(10, True).eligible
    queries = engine.queries(UserBatch(None, by_length[len(by_length) // 2 :][:N_USERS]))  # users of median activity
    retrieved = pipeline.retrieve(queries, eligible)
    requests, seen = pipeline.inputs(retrieved), None if pipeline.schema.repeats else queries.history
    count = pipeline.n_candidates
    steps = {
        "user tower": lambda: retriever.user_vectors(queries, pipeline.clock),
        "search": lambda: retriever.index.search(retrieved.batch.user_vectors, count, eligible.scope, seen),
        "all of retrieval": lambda: pipeline.retrieve(queries, eligible),
        "signals": lambda: pipeline.inputs(retrieved),
        "ranker": lambda: pipeline.scorer.ranker(pipeline.scorer.folded, requests, pipeline.scorer.parts),
    }
    pipeline.scorer(requests)  # computes the items' parts
    for name, step in steps.items():
        with FlopCounterMode(display=False) as arithmetic, CountBytes() as memory:
            step()
        times = {"taken": seconds(step, 21, warm_up=True), "arithmetic": arithmetic.get_total_flops() / flops}
        times["memory"] = memory.written / bandwidth
        show(f"{name}, microseconds per user", **{key: 1e6 * value / N_USERS for key, value in times.items()})


if __name__ == "__main__":
    measure(recsys.load(sys.argv[1], device="cpu"))
