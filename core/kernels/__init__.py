"""The integer kernels that aggregate updates. Results depend on neither order, thread count nor processor.

Every division and right shift truncates towards zero, as Solidity's signed division does.
"""
