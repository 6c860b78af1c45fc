"""Several ranks. Each runs the whole engine on its share of the weights, and all get the same calls.

Only `cluster` and `team` import Ray, and only when they are needed.
"""
