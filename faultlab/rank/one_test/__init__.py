"""`python -m faultlab.rank.one_test FOLDER`: pytest as the user has called it, for one test alone.

It is a package because `multiprocessing` runs any other main module again in each spawned child.
"""
