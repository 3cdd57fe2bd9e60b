"""The programs that benchmarks start on their hosts, one for each contender and job.

A rival's worker runs in that rival's environment, so what workers share needs only NumPy and torch.
"""
