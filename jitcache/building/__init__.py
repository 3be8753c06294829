"""Where the toolchain and the cache meet: `build`, `link`, batches and recordings, and `Artifact`."""
