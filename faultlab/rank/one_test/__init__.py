"""`python -m faultlab.rank.one_test FOLDER` runs pytest as the user called it, but for one test alone.

This is a package because `multiprocessing` runs any other main module again in each spawned child.
"""
