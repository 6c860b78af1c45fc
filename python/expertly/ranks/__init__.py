"""Several ranks. Each runs the whole engine on its share of the weights, and all get the same calls.

Ray is imported only when ranks are started.
"""
