"""Keeps the processes of a run from harming anything outside it. No part of this needs root.

1. Each run works in a private copy of the user's folder (`harness.copies`). Large files and folders are only
   links in that copy, and a link is replaced just before something is written through it (`links`).
2. A seccomp filter (`keeper.seccomp`) stops each system call that could change a file, reach a socket or
   signal a process. The keeper answers the call (`keeper.supervisor`). It replaces links (`keeper.files`),
   tells the run's own sockets from others (`keeper.network`), and reports what it refuses.
3. Landlock, or else read-only mounts, forbid writes outside the run's folders, whatever the keeper answers
   (`confinement`).
4. The harness decides what a refusal means for the verdict (`harness.refusals`).

Start reading at `harness.runs`, which sets all this up around one run. Everything outside `harness` also
runs in the keeper or in a rank, and so uses only the standard library.
"""
