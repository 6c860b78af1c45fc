"""verl imports this through its `verl.plugins` entry point, which makes `rollout.name=expertly` work."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry


def _replica_class() -> type[RolloutReplica]:
    from expertly.verl.replica import Replica

    return Replica


RolloutReplicaRegistry.register("expertly", _replica_class)
_ROLLOUT_REGISTRY["expertly", "async"] = "expertly.verl.adapter.Adapter"
