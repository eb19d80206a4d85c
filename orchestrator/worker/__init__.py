"""The other side: runs a task, a shard or a training in one process."""
