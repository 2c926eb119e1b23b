"""The code that depends on the internals of torch.distributed and gloo.

`backends`, `facts` and `errors` import no torch, so the harness may use them. `census`, `holders`, `native`
and `recorder` inspect a running process, with or without an observer. `taps` reports a program's calls to
the observer.
"""
