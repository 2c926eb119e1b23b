"""Simulates a cluster on one machine, with no root and no namespace.

- `nodes` decides where each process runs, and gives it its host's folders and variables. `rank/nodes.py`
  does the part that needs to be inside a process.
- `nfs` keeps the look-ups that each host's NFS client would have cached.
- `scheduler` signals a job as Slurm and Kubernetes do, and ends what a job leaves behind.
- `commands` answers `hostname`, `sbatch`, `srun` and `scontrol`. The job finds a stand-in for each on its
  PATH, which is `stand_in.py`, and which only passes its arguments on to the harness.
"""
