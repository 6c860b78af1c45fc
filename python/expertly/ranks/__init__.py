"""Several ranks. Each runs the whole engine on its share of the weights, in a loop of its own.

The caller's process is the driver: remote.py stands in for the core's objects, and team.py sends their calls
as numbered commands. A rank carries them out in worker.py. children.py starts ranks on this machine, and
cluster.py on a Ray cluster; Ray is imported only then.
"""
