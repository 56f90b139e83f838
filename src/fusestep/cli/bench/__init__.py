"""``fusestep bench``: time fusestep against torch and other libraries, after checking that their results agree.

Read ``suite.py`` first. A *contender* is one implementation under test. A *workload* (``workloads.py``) is a set of
parameter shapes and options, on which ``run.py`` times the optimizer step alone. A *study* is any other benchmark, and
has a module of its own. The *floor* is the time that a step's memory traffic takes at the measured bandwidth.
"""
