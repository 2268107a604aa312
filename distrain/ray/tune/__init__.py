"""Sweeps under Ray Tune.

Tune's loop runs the scheduler and the searcher. Its trials are thin proxies: the training is done by warm worker groups
that the driver owns. Each start of a sweep is a new Tune experiment, told what the earlier ones learnt.
"""
