"""Warm starts: a fork of a process that has done the imports stands in for a new interpreter.

Nearly all of a short run goes to importing torch and to shutting it down. A warm start saves both:

1. Before a launch, the harness asks its `parent_pool` for a warm parent with the program's environment.
   The first request starts a `parent`, which imports torch and does its one-time `tuning`.
2. The parent forks each rank, or each command. `commands` runs a command line in the fork if
   `python_command` finds that it starts this same Python, with nothing that a fork could not honour.
3. A launcher such as torchrun gets a `fork_server` before its first line. When the launcher starts a Python
   child, the server uses `cloning` to make a fork that is the launcher's real child.
4. Each warm process writes the installed modules that it still had to import to the launch's `import_log`.
5. After the launch, `parent_pool` reads that log. For the next run, the pool forks a second parent from the
   first, and has it import those modules ahead.
6. `import_recording` notes what each of those imports read and changed, with the facts about torch in
   `import_effects`. A module whose import a fork could not inherit is left out.
7. `preloading` hides the modules until the program imports them, and then repeats their recorded effects.
   If the conditions differ from the recorded ones, the harness makes the run again without that module.

One rule holds throughout: a warm start must never change a verdict. Wherever a fork could differ from a new
interpreter, faultlab imports or starts cold, and reports why. docs/how-it-works.md lists the differences that
remain, and tests/warm compares warm runs with cold ones.

The modules run in different processes, so this file imports none of them:

- In the harness: `parent_pool`. It must not import torch or `faultlab.rank`.
- In a warm parent and its forks: `parent`, `commands`, `fork_server`, `preloading`, `import_recording` and
  `tuning`. They must not import the harness.
- In both: `cloning`, `python_command`, `import_log` and `import_effects`. They need only the standard
  library.
"""
