"""The sandbox: the kernel keeps the processes of a run from harming anything outside it.

It has two layers, and neither needs root.

1. A seccomp filter (`seccomp`) stops each system call that could change a file, reach a socket or signal a
   process. The keeper answers it (`supervisor`). It replaces a link in the private copy before a write would
   go through it (`files`, `links`), tells the run's own sockets from others (`network`), and records what it
   refuses.
2. Landlock, or else read-only mounts (`confinement`), forbid writes outside the run's folders, whatever the
   keeper answers.

This package uses only the standard library, because it runs in the keeper and in warm parents.
"""
