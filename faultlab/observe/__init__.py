"""Tools for every hook inside a rank: patching and call sites. They use only the standard library."""
