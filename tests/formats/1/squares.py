import os

from orchestrator import ShardedTask


class Squares(ShardedTask, name="my.squares", version=1):
    def shards(self):
        return [2, 3]

    def run_shard(self, model, shard, context):
        if str(shard) == os.environ["FAILING_SHARD"]:
            raise ValueError("as asked")
        return {"squares": {"square": [shard**2]}}
