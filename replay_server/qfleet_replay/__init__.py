"""The sharded replay: a shard, its ZeroMQ server, and the clients that span shards."""
